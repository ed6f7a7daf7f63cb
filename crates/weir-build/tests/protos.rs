//! How `.proto` files are found and read. The package in `stub-tests` runs the generated code.

use std::fs;

const SERVICE: &str = "syntax = \"proto3\";
package demo;
// Says nothing.
service Quiet {
  rpc Call(Nothing) returns (Nothing);
}
message Nothing {}
";

/// Writes `files`, compiles `proto` and returns the code of the package `demo`, or the error.
fn generate(files: &[(&str, &[u8])], proto: &str) -> Result<String, String> {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    files.iter().for_each(|(name, text)| fs::write(root.join(name), text).unwrap());
    let options = weir_build::configure().out_dir(root);
    let compiled = weir_build::with(options).compile(&[root.join(proto)], &[root]);
    compiled.map_err(|error| format!("{error:?}"))?;
    Ok(fs::read_to_string(root.join("demo.rs")).unwrap())
}

fn generate_from(text: impl AsRef<[u8]>) -> Result<String, String> {
    generate(&[("demo.proto", text.as_ref())], "demo.proto")
}

#[test]
fn a_file_saved_on_windows_gives_the_same_code() {
    let expected = generate_from(SERVICE).unwrap();
    assert!(expected.contains("pub mod quiet_native"));
    let crlf = SERVICE.replace('\n', "\r\n");
    for text in [format!("\u{feff}{SERVICE}"), format!("\u{feff}{crlf}"), crlf] {
        assert_eq!(generate_from(text).unwrap(), expected);
    }
}

#[test]
fn a_file_in_another_encoding_is_refused_by_name() {
    let error = generate_from([b"// caf\xe9\n", SERVICE.as_bytes()].concat()).unwrap_err();
    assert!(error.contains("demo.proto") && error.contains("utf-8"), "{error}");
}

#[test]
fn a_syntax_error_names_its_file_and_line() {
    let broken = SERVICE.replace("returns", "gives");
    for text in [format!("\u{feff}{broken}"), broken] {
        let error = generate_from(text).unwrap_err();
        assert!(error.contains("demo.proto:5:") && error.contains("returns"), "{error}");
    }
}

#[test]
fn an_edition_is_refused_with_what_to_write() {
    let edition = "// A licence.\n\nedition = \"2023\";\npackage other;\n\
                   option features.field_presence = IMPLICIT;\nmessage M { int32 a = 1; }\n";
    let importer = format!("{SERVICE}import \"new.proto\";\n");
    let files = [("new.proto", edition.as_bytes()), ("demo.proto", importer.as_bytes())];
    for proto in ["new.proto", "demo.proto"] {
        let error = generate(&files, proto).unwrap_err();
        assert!(error.starts_with("new.proto:3:1: editions are not supported"), "{error}");
        assert!(error.contains("`syntax = \"proto3\";`"), "{error}");
    }
}

#[test]
fn an_unknown_type_names_its_file_and_line() {
    let error = generate_from(SERVICE.replace("Call(Nothing)", "Call(Nohting)")).unwrap_err();
    assert!(error.contains("demo.proto:5:") && error.contains("Nohting"), "{error}");
}

#[test]
fn a_missing_file_is_called_missing() {
    let error = generate(&[], "absent.proto").unwrap_err();
    assert!(error.starts_with("there is no file") && error.ends_with("absent.proto"), "{error}");
}

#[test]
fn a_missing_import_names_the_line_that_wants_it() {
    let error = generate_from(format!("{SERVICE}import \"absent.proto\";\n")).unwrap_err();
    assert!(error.contains("demo.proto:8:"), "{error}");
    assert!(error.contains("'absent.proto' not found"), "{error}");
}

#[test]
fn a_file_outside_the_include_paths_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let proto = directory.path().join("demo.proto");
    fs::write(&proto, SERVICE).unwrap();
    let error = weir_build::compile(&[proto], &["elsewhere"]).unwrap_err().to_string();
    assert!(error.contains("demo.proto") && error.contains("include path"), "{error}");
}

#[test]
fn only_the_halves_that_were_asked_for_are_generated() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    fs::write(root.join("demo.proto"), SERVICE).unwrap();
    for (client, server) in [(true, false), (false, true), (false, false)] {
        let options = weir_build::configure().build_client(client).build_server(server);
        weir_build::with(options.out_dir(root)).compile(&["demo.proto"], &[root]).unwrap();
        let code = fs::read_to_string(root.join("demo.rs")).unwrap();
        assert!(code.contains("pub struct Nothing"));
        assert_eq!(code.contains("QuietClient"), client);
        assert_eq!(code.contains("QuietServer"), server);
        assert_eq!(code.contains("pub fn service"), server);
    }
}
