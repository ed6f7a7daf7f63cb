//! The `--tls-*` options.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// Runs the command among `cert.pem`, which signs itself and is for `weir.test`, and `key.pem`.
fn weir(arguments: &str) -> Output {
    let folder = TempDir::new().unwrap();
    let made = rcgen::generate_simple_self_signed(["weir.test".into()]).unwrap();
    std::fs::write(folder.path().join("cert.pem"), made.cert.pem()).unwrap();
    std::fs::write(folder.path().join("key.pem"), made.signing_key.serialize_pem()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.args(arguments.split_whitespace()).current_dir(&folder).output().unwrap()
}

const FILES: &str = "--tls-ca cert.pem --tls-cert cert.pem --tls-key key.pem";

#[test]
fn bench_says_whether_its_calls_were_encrypted() {
    let tls = format!("{FILES} --tls-name weir.test");
    for (options, encrypted) in [
        (String::new(), false),
        (format!("{tls} --link tcp --tls-unencrypted-on shm,rdma"), true),
        (format!("{tls} --link shm --tls-unencrypted-on shm,rdma"), false),
    ] {
        let output = weir(&format!("bench --json --duration 100ms {options}"));
        assert!(output.status.success(), "{}", output.stderr.escape_ascii());
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!((&report["encrypted"], &report["errors"]), (&encrypted.into(), &0.into()));
    }
}

#[test]
fn half_of_the_options_is_an_error_and_never_plaintext() {
    for (arguments, cause) in [
        ("serve --listen 127.0.0.1:0 --tls-ca cert.pem", "needs --tls-cert and --tls-key"),
        ("serve --listen 127.0.0.1:0 --tls-cert cert.pem", "--tls-key"),
        ("serve --listen 127.0.0.1:0 --tls-cert cert.pem --tls-key none.pem", "none.pem"),
        ("serve --listen 127.0.0.1:0 --tls-cert cert.pem --tls-key cert.pem", "private key"),
        ("serve --listen 127.0.0.1:0 --tls-cert cert.pem --tls-key /dev/zero", "too large"),
        (&format!("bench {FILES} --tls-crl cert.pem"), "a revocation list has none in PEM"),
        ("bench --tls-name weir.test", "needs --tls-ca"),
        ("bench --tls-ca cert.pem", "needs --tls-cert and --tls-key"),
        (&format!("bench {FILES}"), "is not for 127.0.0.1"),
    ] {
        let output = weir(arguments);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{arguments}: {said}");
    }
}

#[test]
fn a_server_follows_its_files_and_complains_once_of_a_bad_pair() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    let weir = |arguments: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
        command.args(arguments.split_whitespace()).current_dir(&folder).env("WEIR_LOG", "warn");
        command
    };
    let [old, new] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    write("old.pem", old.cert.pem());
    write("new.pem", new.cert.pem());
    write("cert.pem", old.cert.pem());
    write("key.pem", old.signing_key.serialize_pem());
    let mut server = weir("serve --listen 127.0.0.1:0 --tls-cert cert.pem --tls-key key.pem");
    let mut server = server.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    let address = line.trim_start_matches("listening on ");
    let is_trusted_by = |ca: &str| {
        // The files are read at most ten times a second.
        std::thread::sleep(std::time::Duration::from_millis(100));
        let mut bench = weir(&format!("bench {address} --duration 10ms --tls-ca {ca}"));
        bench.output().unwrap().status.success()
    };

    write("cert.pem", new.cert.pem());
    let while_mismatched = ["old.pem", "old.pem", "new.pem"].map(is_trusted_by);
    write("key.pem", new.signing_key.serialize_pem());
    let once_renewed = ["new.pem", "old.pem"].map(is_trusted_by);
    server.kill().unwrap();
    let mut log = String::new();
    server.stderr.take().unwrap().read_to_string(&mut log).unwrap();
    server.wait().unwrap();

    assert_eq!((while_mismatched, once_renewed), ([true, true, false], [true, false]), "{log}");
    let complaints: Vec<_> = log.lines().filter(|line| line.contains("last good")).collect();
    let [complaint] = complaints[..] else { panic!("{log}") };
    assert!(complaint.contains("does not belong") && complaint.contains("key.pem"), "{log}");
}
