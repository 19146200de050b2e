//! Readers and writers of model and data files.
