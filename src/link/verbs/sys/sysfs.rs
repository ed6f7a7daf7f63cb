//! What the kernel says of devices and interfaces, where libibverbs does not.

use std::path::Path;

/// Reads a file under `/sys/class`, or lists a folder there, a name to a line.
pub(crate) fn read_sysfs(name: &str) -> Option<String> {
    let path = Path::new("/sys/class").join(name);
    let Ok(entries) = path.read_dir() else {
        return Some(std::fs::read_to_string(path).ok()?.trim().into());
    };
    let names: Vec<_> =
        entries.flatten().filter_map(|it| it.file_name().into_string().ok()).collect();
    Some(names.join("\n"))
}
