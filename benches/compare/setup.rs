//! Says in words what the figures were measured on.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::programs::{Programs, repository};
use crate::row::{Contender, Row};

pub(crate) fn describe(rows: &[Row], programs: &Programs) -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let mut text = format!(
        "{} CPUs ({}{}), Linux {}",
        std::thread::available_parallelism().map_or(0, usize::from),
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        if cpus.contains(" hypervisor") { ", virtual" } else { "" },
        first_version(&rustix::system::uname().release().to_string_lossy()).unwrap_or_default(),
    );
    let peers = rows.iter().filter_map(|row| version(row.peer.0, programs));
    for peer in peers.collect::<BTreeSet<_>>() {
        text += &format!(", {peer}");
    }
    text
}

fn version(peer: Contender, programs: &Programs) -> Option<String> {
    let printed = |command: &mut Command| String::from_utf8(command.output().ok()?.stdout).ok();
    let locked = |name: &str| {
        let workspace = if peer == Contender::Iceoryx2 { "benches/iceoryx2" } else { "." };
        let lock = fs::read_to_string(repository().join(workspace).join("Cargo.lock")).ok()?;
        Some(lock.split_once(&format!("name = \"{name}\"\n"))?.1.to_owned())
    };
    let (name, text) = match peer {
        Contender::Tonic | Contender::Stubs => ("tonic", locked("tonic")?),
        Contender::Tarpc => ("tarpc", locked("tarpc")?),
        Contender::Bare => ("tokio", locked("tokio")?),
        Contender::Iceoryx2 => ("iceoryx2", locked("iceoryx2")?),
        Contender::Ucx => {
            let info = programs.path(peer).with_file_name("ucx_info");
            ("UCX", printed(Command::new(info).arg("-v"))?)
        }
        Contender::Redis | Contender::RedisOnUnixSocket => {
            let text = printed(programs.command(peer).arg("--version"))?;
            (if text.starts_with("Valkey") { "Valkey" } else { "Redis" }, text)
        }
        _ => return None,
    };
    Some(format!("{name} {}", first_version(&text)?))
}

fn first_version(text: &str) -> Option<&str> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find(|word| word.contains('.'))
}
