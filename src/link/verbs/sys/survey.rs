//! Describes the machine's devices as plain data, from which a route is chosen.

use std::net::Ipv6Addr;

use super::device::{Device, DeviceList, ListedDevice};
use crate::link::verbs::VerbsError;
use crate::link::verbs::address::Fabric;
use crate::link::verbs::bindings::*;
use crate::units::Rate;

/// What a survey found of one device.
#[derive(Clone, Debug)]
pub(crate) struct DeviceInfo {
    pub(crate) name: String,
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
    pub(crate) gids: Vec<GidEntry>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GidEntry {
    pub(crate) index: u8,
    pub(crate) gid: Ipv6Addr,
    pub(crate) fabric: Fabric,
}

pub(crate) fn survey() -> Result<Vec<DeviceInfo>, VerbsError> {
    let list = DeviceList::get()?;
    Ok(list.iter().map(|it| DeviceInfo { name: it.name(), ports: usable_ports(&it) }).collect())
}

fn usable_ports(listed: &ListedDevice<'_>) -> Result<Vec<PortInfo>, String> {
    if !listed.has_infiniband_transport() {
        return Err("it is neither InfiniBand nor RoCE".into());
    }
    let device = listed.open().map_err(|error| error.to_string())?;
    let attributes = device.attributes().map_err(|error| error.to_string())?;
    if attributes.max_srq < 2 {
        return Err("it has no shared receive queues".into());
    }
    ports(&device, attributes.phys_port_cnt).map_err(|error| error.to_string())
}

fn ports(device: &Device, count: u8) -> Result<Vec<PortInfo>, VerbsError> {
    let ports = (1..=count).map(|number| device.port(number)).collect::<Result<Vec<_>, _>>()?;
    let gids = device.gids(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
    let describe = |(number, port): (u8, &ibv_port_attr)| PortInfo {
        number,
        active: port.state == IBV_PORT_ACTIVE,
        lid: port.lid,
        needs_global_route: u32::from(port.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0,
        mtu: 128 << port.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096),
        rate: rate(port.active_width, port.active_speed),
        gids: gids.iter().filter(|it| it.port_num == u32::from(number)).filter_map(gid).collect(),
    };
    Ok((1..=count).zip(&ports).map(describe).collect())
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
