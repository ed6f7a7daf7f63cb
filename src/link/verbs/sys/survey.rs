//! Describes the machine's devices as plain data, from which a route is chosen.

use std::net::Ipv6Addr;

use super::device::{Abilities, Device, DeviceList, ListedDevice};
use super::numa::node_of;
use super::sysfs::read_sysfs;
use crate::link::verbs::VerbsError;
use crate::link::verbs::address::Fabric;
use crate::link::verbs::bindings::*;
use crate::units::Rate;

/// Full membership of the default partition, which is the only one that RoCE has.
const DEFAULT_PARTITION_KEY: u16 = 0xffff;
const MIN_QUEUE_ENTRIES: u32 = 63;

/// What a survey found of one device.
#[derive(Clone, Debug)]
pub(crate) struct DeviceInfo {
    pub(crate) name: String,
    /// Its NUMA node, on a host that has several.
    pub(crate) node: Option<u32>,
    pub(crate) has_shared_queues: bool,
    /// Its ports, or why it cannot be used at all.
    pub(crate) ports: Result<Vec<PortInfo>, String>,
}

#[derive(Clone, Debug)]
pub(crate) struct PortInfo {
    pub(crate) number: u8,
    pub(crate) active: bool,
    pub(crate) lid: u16,
    pub(crate) needs_global_route: bool,
    pub(crate) mtu: u32,
    pub(crate) rate: Rate,
    /// How many cables carry that, which is more than one in a bond.
    pub(crate) members: u8,
    pub(crate) partition_keys: Vec<u16>,
    pub(crate) gids: Vec<GidEntry>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GidEntry {
    pub(crate) index: u8,
    pub(crate) gid: Ipv6Addr,
    pub(in crate::link::verbs) fabric: Fabric,
}

pub(crate) fn survey() -> Result<Vec<DeviceInfo>, VerbsError> {
    let list = DeviceList::get()?;
    Ok(list.iter().map(|listed| describe(&listed)).collect())
}

fn describe(listed: &ListedDevice<'_>) -> DeviceInfo {
    let (name, found) = (listed.name(), examine(listed));
    let has_shared_queues = found.as_ref().is_ok_and(|(has_shared_queues, _)| *has_shared_queues);
    DeviceInfo { node: node_of(&name), name, has_shared_queues, ports: found.map(|(_, it)| it) }
}

/// Whether a device has shared receive queues, and its ports. Or else what it lacks.
fn examine(listed: &ListedDevice<'_>) -> Result<(bool, Vec<PortInfo>), String> {
    match listed.transport() {
        IBV_TRANSPORT_IB => {}
        IBV_TRANSPORT_IWARP => return Err("it speaks iWARP, and lacks RoCE or InfiniBand".into()),
        _ => return Err("it lacks the reliable connections of RoCE or InfiniBand".into()),
    }
    let device = listed.open().map_err(|error| error.to_string())?;
    let attributes = device.attributes().map_err(|error| error.to_string())?;
    let limits = Abilities::of(&attributes).limits;
    if limits.queue_pairs < 2 || limits.queue_depth.min(limits.completions) < MIN_QUEUE_ENTRIES {
        return Err(format!("it lacks two queue pairs with queues of {MIN_QUEUE_ENTRIES} entries"));
    }
    let ports = ports(&device, &listed.name(), attributes.phys_port_cnt);
    Ok((limits.shared_queue_depth.is_some(), ports.map_err(|error| error.to_string())?))
}

fn ports(device: &Device, name: &str, count: u8) -> Result<Vec<PortInfo>, VerbsError> {
    let ports = (1..=count).map(|number| device.port(number)).collect::<Result<Vec<_>, _>>()?;
    let gids = device.gids(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
    let describe = |(number, port): (u8, &ibv_port_attr)| {
        let own = gids.iter().filter(|it| it.port_num == u32::from(number));
        let (active, gids) =
            (port.state == IBV_PORT_ACTIVE, own.filter_map(gid).collect::<Vec<_>>());
        let is_infiniband = gids.iter().any(|entry| entry.fabric == Fabric::InfiniBand);
        let folder = format!("infiniband/{name}/ports/{number}");
        let cable = rate(port.active_width, port.active_speed);
        let (rate, members) = capacity(cable, device.port_speed(number), &folder, &read_sysfs);
        PortInfo {
            number,
            active,
            lid: port.lid,
            needs_global_route: u32::from(port.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0,
            mtu: 128 << port.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096),
            rate,
            members,
            partition_keys: match active && is_infiniband {
                true => device.partition_keys(number, port.pkey_tbl_len),
                false => vec![DEFAULT_PARTITION_KEY],
            },
            gids,
        }
    };
    Ok((1..=count).zip(&ports).map(describe).collect())
}

/// A port's rate, and the cables that carry it.
///
/// Its attributes give the rate of one `cable` of a bond, stop at 100 Gbit/s on older kernels, and
/// have no code for the fastest links. So the device's `whole` speed is taken if it says that, and
/// otherwise the highest of the kernel's figures.
fn capacity(
    cable: Rate,
    whole: Option<Rate>,
    folder: &str,
    sysfs: &dyn Fn(&str) -> Option<String>,
) -> (Rate, u8) {
    let number = |text: String| text.split(' ').next()?.parse::<f64>().ok();
    let interface = sysfs(&format!("{folder}/gid_attrs/ndevs/0"));
    let of_interface = |file: &str| sysfs(&format!("net/{}/{file}", interface.as_ref()?));
    let gigabits = [
        sysfs(&format!("{folder}/rate")).and_then(number),
        of_interface("speed").and_then(number).map(|megabits| megabits / 1000.0),
    ];
    let mut highest = gigabits.into_iter().flatten().fold(cable.bits_per_second() / 1e9, f64::max);

    let is_up = |name: &&str| sysfs(&format!("net/{name}/operstate")).is_some_and(|it| it == "up");
    let bonded = of_interface("bonding/slaves").map(|it| it.split(' ').filter(is_up).count());
    let members = match of_interface("bonding/mode") {
        Some(mode) if mode.starts_with("active-backup") => {
            highest = cable.bits_per_second() / 1e9;
            1
        }
        // A virtual function sees no bond, but its speed is that of several cables.
        _ => {
            bonded.or(whole.map(|it| (it.bits_per_second() / 1e9 / highest) as usize)).unwrap_or(1)
        }
    };
    (whole.unwrap_or(Rate::from_gbps(highest)), members.clamp(1, u8::MAX.into()) as u8)
}

fn gid(entry: &ibv_gid_entry) -> Option<GidEntry> {
    Some(GidEntry {
        // An address vector has one byte for the index.
        index: entry.gid_index.try_into().ok()?,
        // SAFETY: both of the union's members are sixteen plain bytes.
        gid: unsafe { entry.gid.raw }.into(),
        fabric: match entry.gid_type {
            IBV_GID_TYPE_IB => Fabric::InfiniBand,
            IBV_GID_TYPE_ROCE_V1 => Fabric::RoceV1,
            IBV_GID_TYPE_ROCE_V2 => Fabric::RoceV2,
            _ => return None,
        },
    })
}

/// Decodes InfiniBand's codes for a link's width and speed, which Ethernet ports borrow.
fn rate(width: u8, speed: u8) -> Rate {
    let lanes = match width {
        2 => 4.0,
        4 => 8.0,
        8 => 12.0,
        16 => 2.0,
        _ => 1.0,
    };
    let gigabits_per_lane = match speed {
        1 => 2.5,
        2 => 5.0,
        4 | 8 => 10.0,
        16 => 14.0,
        32 => 25.0,
        64 => 50.0,
        _ => 100.0,
    };
    Rate::from_gbps(lanes * gigabits_per_lane)
}

#[test]
fn a_bond_has_the_rate_of_the_members_that_carry_traffic() {
    let capacity = |mode: &str, speed: &str, whole: Option<f64>| {
        let sysfs = |name: &str| match name {
            "port/gid_attrs/ndevs/0" => Some("bond0".into()),
            "port/rate" => Some("100 Gb/sec (4X EDR)".into()),
            "net/bond0/speed" => Some(speed.into()),
            "net/bond0/bonding/slaves" if !mode.is_empty() => Some("a b c".into()),
            "net/bond0/bonding/mode" if !mode.is_empty() => Some(mode.into()),
            "net/a/operstate" | "net/b/operstate" => Some("up".into()),
            _ => None,
        };
        let (rate, members) =
            capacity(Rate::from_gbps(100.0), whole.map(Rate::from_gbps), "port", &sysfs);
        (rate.bits_per_second() / 1e9, members)
    };
    assert_eq!(capacity("802.3ad 4", "200000", None), (200.0, 2));
    assert_eq!(capacity("active-backup 1", "200000", None), (100.0, 1));
    assert_eq!(capacity("", "-1", None), (100.0, 1));
    assert_eq!(capacity("", "400000", None), (400.0, 1), "an older kernel's faster port");
    assert_eq!(capacity("", "100000", Some(200.0)), (200.0, 2), "a bond's virtual function");
}
