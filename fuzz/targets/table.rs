#![no_main]

use anfora_formats::table::DataTable;
use anfora_ir::DType;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    anfora_fuzz::as_file("data.csv", bytes, |path| {
        let Ok(table) = DataTable::read(path) else { return };
        for column in table.columns() {
            _ = table.find(&table.name(column));
            _ = table.numbers(&[column], DType::F32);
            _ = table.numbers(&[column], DType::I32);
            _ = table.class_names(column).map(|classes| table.labels(column, &classes));
        }
    });
});
