//! What `SerdeService` refuses, where tonic's generator would panic.

use weir_build::SerdeService;

#[track_caller]
fn assert_refused(service: SerdeService, cause: &str) {
    let directory = tempfile::tempdir().unwrap();
    let error = service.compile_into(&directory).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_service_needs_a_name_that_rust_and_a_file_can_have() {
    for name in ["", "shop.", "my stock", "shop.1st", "../shop.Stock", "type"] {
        assert_refused(SerdeService::new(name), "Name or package.Name");
    }
}

#[test]
fn a_method_needs_a_rust_name() {
    for name in ["", "get count", "type", "1st", " get"] {
        let service = SerdeService::new("Stock").unary(name, "()", "()");
        assert_refused(service, &format!("{name:?} cannot be the name of a method"));
    }
}

#[test]
fn two_methods_cannot_share_a_name_on_the_wire() {
    let service = SerdeService::new("Stock").unary("get_count", "()", "()");
    assert_refused(service.streaming("getCount", "()", "()"), "declared twice");
}

#[test]
fn messages_must_be_types() {
    let service = SerdeService::new("Stock");
    assert_refused(service.clone().unary("get", "Vec<u8", "()"), "\"Vec<u8\", which is not");
    assert_refused(service.unary("get", "()", ""), "\"\", which is not");
}

#[test]
fn a_directory_that_is_missing_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let error = SerdeService::new("Stock").compile_into(directory.path().join("absent"));
    let error = error.unwrap_err().to_string();
    assert!(error.contains("cannot write") && error.contains("absent/Stock.rs"), "{error}");
}
