//! The state, the GIDs and the MTU of each port.

use std::net::IpAddr;

use super::Finding;
use crate::link::verbs::address::Fabric;
use crate::link::verbs::sys::{DeviceInfo, GidEntry, PortInfo};

const LARGEST_MTU: u32 = 4096;

/// Reads a file under `/sys/class`, or lists a folder there, a name to a line.
pub(super) type Sysfs<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Each finding comes with the number of its port, if it is about one.
pub(super) fn describe(device: &DeviceInfo, sysfs: Sysfs<'_>) -> Vec<(Option<u8>, Finding)> {
    let ports = match &device.ports {
        Ok(ports) => ports,
        Err(reason) => {
            let finding = Finding::new("device", format!("{}: {reason}", device.name)).problem(
                "Weir needs InfiniBand or RoCE, to which an iWARP NIC can often be switched, and leave \
                 to read and write /dev/infiniband/uverbs*",
            );
            return vec![(None, finding)];
        }
    };
    let mut findings = vec![(None, Finding::new("device", &device.name))];
    for info in ports {
        let read =
            |file| sysfs(&format!("infiniband/{}/ports/{}/{file}", device.name, info.number));
        let port = Port {
            info,
            name: format!("{} port {}", device.name, info.number),
            is_infiniband: info.gids.iter().any(|entry| entry.fabric == Fabric::InfiniBand),
            interface: read("gid_attrs/ndevs/0").unwrap_or("INTERFACE".into()),
        };
        let checks = match info.active {
            true => vec![port.active(), port.gids(), port.mtu()],
            false => vec![port.inactive(&read("state").unwrap_or_default())],
        };
        findings.extend(checks.into_iter().map(|finding| (Some(info.number), finding)));
    }
    findings
}

struct Port<'a> {
    info: &'a PortInfo,
    name: String,
    is_infiniband: bool,
    interface: String,
}

impl Port<'_> {
    fn active(&self) -> Finding {
        let Self { info, name, interface, .. } = self;
        let gigabits = info.rate.bits_per_second() / 1e9;
        let fabric = match self.is_infiniband {
            true => format!("InfiniBand with LID {}", info.lid),
            false => format!("RoCE on {interface}"),
        };
        Finding::new("port", format!("{name} is active: {fabric}, {gigabits} Gbit/s"))
    }

    /// `state` is the kernel's, such as `2: INIT`.
    fn inactive(&self, state: &str) -> Finding {
        let Self { name, interface, .. } = self;
        if state.ends_with("INIT") || state.ends_with("ARMED") {
            let finding = Finding::new("port", format!("{name} has a link, but is not configured"));
            return finding.problem("start a subnet manager, such as opensm, on the fabric");
        }
        Finding::new("port", format!("{name} is down")).problem(match self.is_infiniband {
            true => {
                "check its cable and the switch's port; `ibstat` shows its physical state".into()
            }
            false => format!("run `ip link set {interface} up`, and check its cable"),
        })
    }

    fn gids(&self) -> Finding {
        let Self { info, name, interface, .. } = self;
        let entries = || info.gids.iter().filter(|entry| !entry.gid.is_unspecified());
        let listed: Vec<_> = entries().map(show).collect();
        let add_address =
            format!("give it an address: `ip address add ADDRESS/PREFIX dev {interface}`");
        if listed.is_empty() {
            return Finding::new("gid", format!("{name} has no GID")).problem(add_address);
        }
        let finding = |lack| Finding::new("gid", format!("{name} has {}{lack}", listed.join(", ")));
        let is_routable = |entry: &GidEntry| match entry.gid.to_canonical() {
            IpAddr::V4(address) => !address.is_link_local(),
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        };
        let mut roce_v2 = entries().filter(|entry| entry.fabric == Fabric::RoceV2).peekable();
        if self.is_infiniband {
            finding("")
        } else if roce_v2.peek().is_none() {
            finding("; none is RoCEv2")
                .warning("turn RoCEv2 on in the NIC: RoCEv1 crosses no router")
        } else if !roce_v2.any(is_routable) {
            finding("; all are link-local").warning(add_address)
        } else {
            finding("")
        }
    }

    fn mtu(&self) -> Finding {
        let Self { info, name, interface, .. } = self;
        let finding = Finding::new("mtu", format!("{name} has an MTU of {}", info.mtu));
        match (info.mtu, self.is_infiniband) {
            (LARGEST_MTU, _) => finding,
            (_, true) => finding.warning("4096 is faster for bulk; the subnet manager sets it"),
            (_, false) => finding.warning(format!(
                "4096 is faster for bulk: if every switch allows it, run `ip link set {interface} \
                 mtu 4200`"
            )),
        }
    }
}

fn show(entry: &GidEntry) -> String {
    let kind = match entry.fabric {
        Fabric::InfiniBand => "InfiniBand",
        Fabric::RoceV1 => "RoCEv1",
        Fabric::RoceV2 => "RoCEv2",
    };
    format!("[{}] {} {kind}", entry.index, entry.gid.to_canonical())
}
