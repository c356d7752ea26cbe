"""Reading, validation, decoding and splitting of datasets."""
