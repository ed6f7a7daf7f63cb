//! Chooses the device, port, GID and MTU for a connection.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::fmt;
use std::net::IpAddr;

use super::address::{Fabric, PortAddress, is_valid_mtu};
use super::sys::{self, DeviceInfo, PortInfo};
use super::{VerbsError, VerbsOptions};
use crate::units::Rate;

/// The local end of a path: a device, one of its ports and one of that port's GIDs.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(super) device: String,
    pub(super) port: u8,
    pub(super) gid_index: u8,
    pub(super) address: PortAddress,
    pub(super) rate: Rate,
}

impl Route {
    /// Chooses the route for a connection whose handshake socket has the address `local_ip`.
    pub(crate) fn select(options: &VerbsOptions, local_ip: IpAddr) -> Result<Self, VerbsError> {
        choose(&sys::survey()?, options, local_ip)
    }

    /// Names the NIC's port, which all routes through it share.
    pub(crate) fn port_name(&self) -> String {
        format!("{} port {}", self.device, self.port)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.port_name(), self.address)
    }
}

/// How likely a GID is to reach the peer, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    /// The handshake has just shown that this address and the peer reach each other.
    SocketAddress,
    /// An active InfiniBand port was cabled for RDMA, which an Ethernet port need not have been.
    InfiniBand,
    SameIpVersion {
        common_prefix: Reverse<u32>,
    },
    OtherIpVersion,
    LinkLocal,
    RoceV1,
}

impl Fitness {
    fn of(address: &PortAddress, local_ip: IpAddr) -> Self {
        match address.fabric {
            Fabric::InfiniBand => return Self::InfiniBand,
            Fabric::RoceV1 => return Self::RoceV1,
            Fabric::RoceV2 => {}
        }
        let near = |bits| Self::SameIpVersion { common_prefix: Reverse(bits) };
        match (address.gid.to_canonical(), local_ip.to_canonical()) {
            (gid, local) if gid == local => Self::SocketAddress,
            (IpAddr::V4(gid), _) if gid.is_link_local() => Self::LinkLocal,
            (IpAddr::V6(gid), _) if gid.is_unicast_link_local() => Self::LinkLocal,
            (IpAddr::V4(gid), IpAddr::V4(local)) => {
                near((gid.to_bits() ^ local.to_bits()).leading_zeros())
            }
            (IpAddr::V6(gid), IpAddr::V6(local)) => {
                near((gid.to_bits() ^ local.to_bits()).leading_zeros())
            }
            _ => Self::OtherIpVersion,
        }
    }
}

pub(super) fn choose(
    devices: &[DeviceInfo],
    options: &VerbsOptions,
    local_ip: IpAddr,
) -> Result<Route, VerbsError> {
    let named = |device: &&DeviceInfo| options.device.as_ref().is_none_or(|it| *it == device.name);
    let mut routes = Vec::new();
    let mut obstacles = Vec::new();
    for outcome in devices.iter().filter(named).flat_map(|device| device_routes(device, options)) {
        match outcome {
            Ok(found) => routes.extend(found),
            Err(obstacle) => obstacles.push(obstacle),
        }
    }

    let best = routes.into_iter().min_by_key(|route| {
        (Fitness::of(&route.address, local_ip), Reverse(route.rate.bits_per_second() as u64))
    });
    let Some(mut route) = best else {
        return Err(explain(obstacles, devices, options));
    };
    if let Some(mtu) = options.mtu {
        if !is_valid_mtu(mtu) || mtu > route.address.mtu {
            return Err(VerbsError::InvalidMtu { mtu, port_mtu: route.address.mtu });
        }
        route.address.mtu = mtu;
    }
    Ok(route)
}

/// For each port that the options allow, its routes or why it has none.
fn device_routes(
    device: &DeviceInfo,
    options: &VerbsOptions,
) -> Vec<Result<Vec<Route>, VerbsError>> {
    let name = || device.name.clone();
    match (&device.ports, options.port) {
        (Err(reason), _) => {
            vec![Err(VerbsError::UnusableDevice { device: name(), reason: reason.clone() })]
        }
        (Ok(ports), None) => ports.iter().map(|port| port_routes(name(), port, options)).collect(),
        (Ok(ports), Some(number)) => vec![match ports.iter().find(|port| port.number == number) {
            Some(port) => port_routes(name(), port, options),
            None => Err(VerbsError::UnknownPort { device: name(), port: number }),
        }],
    }
}

fn port_routes(
    device: String,
    port: &PortInfo,
    options: &VerbsOptions,
) -> Result<Vec<Route>, VerbsError> {
    if !port.active {
        return Err(VerbsError::PortDown { device, port: port.number });
    }
    let routes: Vec<_> = (port.gids.iter())
        .filter(|entry| !entry.gid.is_unspecified())
        .filter(|entry| options.gid_index.is_none_or(|index| index == entry.index))
        .map(|entry| Route {
            device: device.clone(),
            port: port.number,
            gid_index: entry.index,
            address: PortAddress {
                fabric: entry.fabric,
                gid: entry.gid,
                lid: port.lid,
                global: entry.fabric != Fabric::InfiniBand || port.needs_global_route,
                mtu: port.mtu,
            },
            rate: port.rate,
        })
        .collect();
    match options.gid_index {
        _ if !routes.is_empty() => Ok(routes),
        Some(index) => Err(VerbsError::UnknownGid { device, port: port.number, index }),
        None => Err(VerbsError::EmptyGidTable { device, port: port.number }),
    }
}

/// Reports the port that came closest to working, since it is the one that the user meant.
fn explain(
    obstacles: Vec<VerbsError>,
    devices: &[DeviceInfo],
    options: &VerbsOptions,
) -> VerbsError {
    let closest = obstacles.into_iter().min_by_key(|obstacle| match obstacle {
        VerbsError::EmptyGidTable { .. } | VerbsError::UnknownGid { .. } => 0,
        VerbsError::PortDown { .. } => 1,
        _ => 2,
    });
    closest.unwrap_or_else(|| match &options.device {
        Some(name) if !devices.is_empty() => VerbsError::UnknownDevice {
            name: name.clone(),
            present: devices.iter().map(|device| device.name.clone()).collect(),
        },
        _ => VerbsError::NoDevice,
    })
}
