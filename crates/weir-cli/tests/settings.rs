//! Operator settings reach a program through its environment.

use std::process::Command;

use serde_json::Value;

/// Runs `weir bench`, and its server, with a file of settings and some variables.
fn bench(file: &str, variables: &[(&str, &str)], options: &str) -> Result<Value, String> {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, format!("version = 1\n{file}")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.args(["bench", "--json", "--duration=10ms"]).args(options.split_whitespace());
    let output =
        command.env("WEIR_CONFIG", &path).envs(variables.iter().copied()).output().unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
}

#[test]
fn an_option_comes_before_a_variable_and_that_before_the_file() {
    let file = "link = 'tcp'\nwait = 'spin'\ncongestion = 'swift'";
    let variables = [("WEIR_WAIT", "event"), ("WEIR_CONGESTION", "timely")];
    let report = bench(file, &variables, "--cc none").unwrap();
    assert_eq!([&report["link"], &report["wait"], &report["cc"]], ["tcp", "event", "none"]);
    assert_eq!(bench(file, &variables, "--link shm").unwrap()["link"], "shm");
}

#[test]
fn a_mistake_stops_the_program_and_is_named() {
    for (file, variables, cause) in [
        ("rdma.gid = 3", &[][..], "line 2: unknown key \"rdma.gid\""),
        ("congestion = 'bbr'", &[], "line 2: bad value for congestion"),
        ("", &[("WEIR_LINK", "ib")], "WEIR_LINK: bad value for link"),
    ] {
        let error = bench(file, variables, "").unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_unknown_variable_is_logged_with_the_nearest_name_and_stops_nothing() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.args(["bench", "--json", "--duration=10ms"]).env("WEIR_LOG", "warn");
    command.envs([("WEIR_LNIK", "tcp"), ("WEIR_TOKEN", "hunter2"), ("WEIR_SERVICE_HOST", "a")]);
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["link"], "shm");
    assert!(log.contains("unknown variable WEIR_LNIK; the nearest is WEIR_LINK"), "{log}");
    assert!(log.contains("WEIR_TOKEN") && !log.contains("hunter2"), "{log}");
    assert!(!log.contains("WEIR_SERVICE_HOST"), "{log}");
}
