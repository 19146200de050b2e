mod engine;
mod files;
mod grad;
mod mindspore;
mod rule_files;
