"""The `agnoload` command, as its installed entry point runs it, but in this process."""

from importlib.metadata import entry_points

main = entry_points(group="console_scripts")["agnoload"].load()
