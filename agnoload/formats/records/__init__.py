"""Sources of serialised records: TFRecord, ArrayRecord and TensorFlow Datasets."""
