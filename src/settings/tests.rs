use proptest::prelude::*;

use super::keys::KEYS;
use super::*;
use crate::units::Lane;
use crate::{EndpointBuilder, LinkKind, Wait};

const MANUAL: &str = include_str!("../../docs/settings.md");

fn built_in() -> EndpointBuilder {
    EndpointBuilder(Config::built_in())
}

fn from_file(text: &str) -> Result<Config, String> {
    let applied =
        file::parse("w.toml", text).and_then(|settings| apply(Config::built_in(), &settings));
    applied.map_err(|error| error.to_string())
}

fn from_variables(variables: &[(&str, &str)], default_file: &Path) -> Result<Config, String> {
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    let applied = gather(variables, default_file).and_then(|it| apply(Config::built_in(), &it));
    applied.map_err(|error| error.to_string())
}

#[test]
fn a_file_and_the_environment_do_what_the_builder_does() {
    let expected = (built_in().link(LinkKind::Rdma).congestion("dcqcn:g=0.004,min-rate=1Gbps"))
        .pinned_bytes(64_000_000)
        .keep_alive_interval(None)
        .rdma_gid_index(3)
        .rdma_traffic_class(Lane::Short, 106)
        .rdma_service_level(Lane::Bulk, 5);
    let text = "\u{feff}version = 1\r\nlink = 'RDMA'\r\npinned_bytes = 64_000_000\n\
                congestion = { name = 'dcqcn', g = 0.004, min-rate = '1Gbps' }\n\
                keep-alive-interval = 'off'\n\
                [rdma]\ngid-index = '3'\nshort.traffic-class = 0x6a\n[rdma.bulk]\nservice-level = 5";
    assert_eq!(from_file(text).as_ref(), Ok(&expected.0));

    let variables = [
        ("WEIR_LINK", "rdma"),
        ("WEIR_CONGESTION", "dcqcn:g=0.004,min-rate=1Gbps"),
        ("WEIR_PINNED_BYTES", " 64 MB"),
        ("WEIR_KEEP_ALIVE_INTERVAL", "off"),
        ("WEIR_RDMA_GID_INDEX", "3"),
        ("WEIR_RDMA_SHORT_TRAFFIC_CLASS", "0x6a"),
        ("WEIR_RDMA_BULK_SERVICE_LEVEL", "5"),
    ];
    assert_eq!(from_variables(&variables, Path::new("")), Ok(expected.0));
}

#[test]
fn variables_come_before_the_file_and_an_empty_one_restores_the_default() {
    let path = std::env::temp_dir().join(format!("weir-settings-{}.toml", std::process::id()));
    std::fs::write(&path, "version = 1\nlink = 'tcp'\nwait = 'spin'\nrdma.port = 2").unwrap();
    let mixed = from_variables(&[("WEIR_WAIT", "event"), ("WEIR_RDMA_PORT", "")], &path);
    let without_file = from_variables(&[("WEIR_CONFIG", "")], &path);
    let by_builder = built_in().wait(Wait::Event).settings_file(&path).unwrap().rdma_port(1);
    std::fs::remove_file(&path).unwrap();

    assert_eq!(mixed, Ok(built_in().link(LinkKind::Tcp).wait(Wait::Event).0));
    assert_eq!(without_file, Ok(Config::built_in()));
    assert_eq!(by_builder.0, built_in().link(LinkKind::Tcp).wait(Wait::Spin).rdma_port(1).0);
    let missing = from_variables(&[("WEIR_CONFIG", path.to_str().unwrap())], &path);
    assert!(missing.unwrap_err().contains("cannot read Weir's settings from"));
}

#[test]
fn mistakes_in_a_file_are_named_with_their_line() {
    for (line, cause) in [
        ("lnik = 'tcp'", "unknown key \"lnik\""),
        ("rdma.short.class = 1", "unknown key \"rdma.short.class\""),
        ("[fabric]", "unknown key \"fabric\""),
        ("link = 'pigeon'", "bad value for link: unknown link \"pigeon\""),
        ("link = ['tcp']", "bad value for link: expected a string"),
        ("link = tcp", "\"link = tcp\" is not TOML"),
        ("idle-timeout = 5", "bad value for idle-timeout: expected a time"),
        ("max-connections = 0", "at least 1"),
        ("pinned-bytes = 64", "bad value for pinned-bytes"),
        ("rdma.mtu = 1500", "power of two"),
        ("rdma.device = ''", "it is empty"),
        ("rdma.bulk.service-level = 16", "up to 15, found \"16\""),
        ("rdma.bulk.traffic-class = -1", "up to 255"),
        ("congestion = { g = 1 }", "needs a name"),
        ("rdma = { gid-index = 1, gid_index = 2 }", "rdma.gid-index is set twice"),
    ] {
        let error = from_file(&format!("version = 1\n{line}")).unwrap_err();
        assert!(error.starts_with("w.toml, line 2: ") && error.contains(cause), "{error}");
    }
    for text in ["", "link = 'tcp'", "version = 2\nnew-key = 1"] {
        assert!(from_file(text).unwrap_err().contains("`version = 1`"));
    }
}

#[test]
fn unknown_variables_change_nothing() {
    let read = |name, value| from_variables(&[(name, value)], Path::new(""));
    assert!(read("WEIR_RDMA_PORT", "one").unwrap_err().starts_with("WEIR_RDMA_PORT: bad value"));
    for (name, value) in [
        ("WEIR_RDMA_GID", "3"),
        ("WEIR_VERSION", "1"),
        ("WEIR_HOME", "/x"),
        ("WEIR_", ""),
        ("WEIR", "target/weir"),
        ("WEIR_LOG", "info"),
        ("WEIR_TEST_HOST", "192.0.2.2:7000"),
        ("WEIR_KV_SERVICE_HOST", "192.0.2.9"),
        ("WEIR_SERVICE_PORT_GRPC", "50051"),
        ("WEIR_RDMA_PORT", "tcp://192.0.2.9:50051"),
        ("WEIR_PORT_50051_TCP_ADDR", "192.0.2.9"),
    ] {
        assert_eq!(read(name, value), Ok(Config::built_in()), "{name}");
    }
}

#[test]
fn the_manual_has_every_key_and_its_example_is_valid() {
    for key in KEYS {
        assert!(MANUAL.contains(&format!("`{}`", key.name)), "{}", key.name);
    }
    let example = MANUAL.split("```toml").nth(1).and_then(|rest| rest.split("```").next());
    assert_ne!(from_file(example.unwrap()).unwrap(), Config::built_in());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_value_is_taken_or_refused_by_name(
        key in 0..KEYS.len(),
        value in "-?[0-9]{0,22}(\\.[0-9]|e30)? ?(|s|h|k|GiB|µs|é)",
    ) {
        let name = KEYS[key].name;
        if let Err(error) = from_file(&format!("version = 1\n{name} = '{value}'")) {
            prop_assert!(error.contains(&format!("bad value for {name}")), "{error}");
        }
    }
}
