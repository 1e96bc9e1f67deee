# A script that runs under a release, and imports its neighbours as a script does.
collect_ignore = ["write_goldens.py"]
