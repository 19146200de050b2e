mod manual;
mod mindspore;
mod table;
mod tensors;
