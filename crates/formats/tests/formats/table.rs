use anfora_formats::FormatError;
use anfora_formats::table::DataTable;
use anfora_ir::{DType, Scalar};

fn table(contents: impl AsRef<[u8]>) -> Result<DataTable, FormatError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data.csv");
    std::fs::write(&path, contents).unwrap();
    DataTable::read(&path)
}

fn numbers(contents: impl AsRef<[u8]>) -> Result<Vec<f64>, FormatError> {
    let table = table(contents)?;
    Ok(table
        .numbers(&table.columns().collect::<Vec<_>>(), DType::F64)?
        .scalars()
        .map(Scalar::as_f64)
        .collect())
}

#[test]
fn every_way_of_saving_gives_the_same_numbers() {
    let clean = "a,b,y\n1.5,-2,0\n1234.25,0.001,1\n3,4,2\n";
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = [1.5, -2.0, 0.0, 1234.25, 0.001, 1.0, 3.0, 4.0, 2.0];
    assert_eq!(numbers(utf16).unwrap(), expected);
    for text in [
        clean,
        &clean.replace('\n', "\r\n"),
        &clean.replace('\n', "\r"),
        &clean.replace(',', "\t"),
        &clean.replace(',', " , "),
        &clean.replace(',', "  "),
        &clean.replace('\n', ",,\n,,,,\n\n"),
        &clean.replace(',', ";").replace('.', ","),
        &format!("sep=|\n{}", clean.replace(',', "|")),
        &format!("\u{feff}{clean}"),
        &format!("Samples of 2024\n\n{clean}"),
        &format!("Samples,,\nExported,2024,\n,,\n{clean}"),
        "1.5,-2,0\n1234.25,0.001,1\n3,4,2",
        "Samples\n1.5,-2,0\n1234.25,0.001,1\n3,4,2",
        "0,1,y\n1.5,-2,0\n1234.25,0.001,1\n3,4,2",
        ",a,b,y\n0,1.5,-2,0\n1,1234.25,0.001,1\n2,3,4,2",
        ",a,b,y\n,1.5,-2,0\n,1234.25,0.001,1\n,3,4,2",
        "a,b,y\n\"1,5\",\u{2212}2,FALSE\n\"1.234,25\",\"1,0E-3\",true\n+3,4,2",
        "a,b,y\n1.5, \"-2\",0\n\"1,234.25\",1e-3,1\n3.,4,2",
    ] {
        assert_eq!(numbers(text).as_deref(), Ok(&expected[..]), "{text:?}");
    }
}

#[test]
fn faults_are_named_with_their_row_and_column() {
    for (text, complaint) in [
        ("a,b\r\n1,2\r\n\r\n3,\r\n5,6", "data.csv, row 4, column 2 (`b`): the cell is empty"),
        ("a,b\n1,2\nNaN,4\n5,6", "row 3, column 1 (`a`): `NaN` is a missing value"),
        ("1,2x,3\n4,5,6\n7,8,9", "row 1, column 2: `2x` is not a number"),
        ("1,,\n4,5,6\n7,8,9", "row 1, column 2: the cell is empty"),
        ("a,b\n1,2\n3,inf\n5,6", "`inf` is not a number"),
        ("a,b\n1,2\n3,1e999\n5,6", "`1e999` is too large"),
        ("a,b,c\n1,2,3\n1,2,3\n4,5", "row 4 has 2 cells, but the table has 3 columns"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9", "row 3 has 3 cells, but the table has 2 columns"),
        ("a;b\n1,5;2\n3.5;4", "row 3, column 1 (`a`): `3.5` has another decimal mark"),
        ("a;b\n1.234;2\n3;4", "`1.234` could be a fraction or a number of thousands"),
        ("0,1,2,3\n5,6,7,8\n5,6,7,8", "row 1 counts 0, 1, 2"),
        ("a,b\n", "no rows"),
        ("\n\n", "the table is empty"),
    ] {
        let error = numbers(text).unwrap_err().to_string();
        assert!(error.contains(complaint), "{text:?} gave {error}");
    }
}

#[test]
fn numbered_columns_beside_a_name_are_a_header() {
    assert_eq!(table("0,1,kind\n5,6,cat\n7,8,dog").unwrap().lines(), [2, 3]);
    assert_eq!(table("0,1,dog\n5,6,cat\n7,8,dog").unwrap().lines(), [1, 2, 3]);
}

#[test]
fn class_names_are_numbered_in_sorted_order() {
    let table = table("x,Kind\n1,dog\n\n2,Cat\n3,cat\n4,\"big\nemu\"\n5,DOG\n").unwrap();
    let column = table.find("kind").unwrap();
    let classes = table.class_names(column).unwrap();
    assert_eq!(classes, ["big\nemu", "Cat", "dog"]);
    assert_eq!(table.labels(column, &classes).unwrap().as_slice::<i64>().unwrap(), [2, 1, 1, 0, 2]);
    assert_eq!(table.lines(), [2, 4, 5, 6, 8]);
    assert_eq!(table.class_names(0), None);
    assert!(table.find("label").unwrap_err().message.ends_with("the columns are x, Kind"));
}
