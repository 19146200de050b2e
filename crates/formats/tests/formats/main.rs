mod mindspore;
mod table;
mod tensors;
