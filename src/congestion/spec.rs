//! A choice of controller in a configuration file.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;

/// A controller and its parameters, as a field of a program's own configuration.
///
/// It reads a spec such as `"dcqcn:g=0.004"`, or a table such as TOML's
/// `{ name = "dcqcn", g = 0.004, min-rate = "100Mbps" }`. Give it to any `congestion` setter.
/// The name and parameters are checked when the endpoint starts.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Written")]
pub struct Spec(String);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a controller, or a table of its name and parameters")]
enum Written {
    Text(String),
    Table {
        name: String,
        #[serde(flatten)]
        parameters: BTreeMap<String, Scalar>,
    },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Scalar {
    Text(String),
    Number(f64),
    Flag(bool),
}

impl From<Written> for Spec {
    fn from(written: Written) -> Self {
        let (mut spec, parameters) = match written {
            Written::Text(spec) => return Self(spec),
            Written::Table { name, parameters } => (name, parameters),
        };
        for (index, (name, value)) in parameters.into_iter().enumerate() {
            let separator = if index == 0 { ':' } else { ',' };
            spec += &match value {
                Scalar::Text(text) => format!("{separator}{name}={text}"),
                Scalar::Number(number) => format!("{separator}{name}={number}"),
                Scalar::Flag(flag) => format!("{separator}{name}={flag}"),
            };
        }
        Self(spec)
    }
}

impl From<Spec> for String {
    fn from(spec: Spec) -> Self {
        spec.0
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
