//! Imports in the library point one way, as `docs/architecture.md` says.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

/// A module may use only those after it.
const LAYERS: [&str; 16] = [
    "fault",
    "custom_link",
    "rpc",
    "mux",
    "sim",
    "endpoint",
    "stats",
    "tls",
    "protocol",
    "link",
    "congestion",
    "quantity",
    "buffer",
    "text",
    "units",
    "error",
];
/// These reach across the layers to test them.
const EXEMPT: [&str; 5] = ["tests", "fuzz", "benchmarks", "on_device", "lib.rs"];

fn code_of(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The first name of each path that `rest` continues with: one, or a list in braces.
fn first_names(rest: &str) -> Vec<&str> {
    let paths = rest
        .strip_prefix('{')
        .map_or(vec![rest], |list| list.split(';').next().unwrap().split(',').collect());
    let is_end = |c: char| !c.is_alphanumeric() && c != '_';
    paths.into_iter().filter_map(|path| path.trim().split(is_end).next()).collect()
}

/// The layer of each module, and of each name that the crate's root exports.
fn layers_by_name(root: &str) -> HashMap<&str, usize> {
    let mut layers: HashMap<_, _> = LAYERS.into_iter().zip(0..).collect();
    for export in root.split("pub use self::").skip(1) {
        let path = export.split(';').next().unwrap();
        let layer = layers[first_names(path)[0]];
        let names = first_names(path.rsplit("::").next().unwrap());
        layers.extend(names.into_iter().map(|name| (name, layer)));
    }
    layers
}

#[test]
fn no_module_uses_one_above_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../src");
    let root = code_of(&source.join("lib.rs"));
    let layers = layers_by_name(&root);
    let (mut paths, mut upward, mut checked) = (vec![source.clone()], Vec::new(), 0);
    while let Some(path) = paths.pop() {
        let name = path.strip_prefix(&source).unwrap().to_str().unwrap();
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if !EXEMPT.iter().any(|part| name.contains(part)) {
            let own = layers[first_names(name)[0]];
            for used in code_of(&path).split("crate::").skip(1).flat_map(first_names) {
                checked += 1;
                if layers.get(used).is_some_and(|&layer| layer < own) {
                    upward.push(format!("{name} uses {used}"));
                }
            }
        }
    }
    assert!(checked > 100, "only {checked} imports were found");
    assert!(upward.is_empty(), "{upward:#?}");
}
