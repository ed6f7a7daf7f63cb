//! Chooses the devices, ports, GIDs, partition and MTU for a connection.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::fmt;
use std::net::IpAddr;

use super::address::{FULL_MEMBER, Fabric, PortAddress, is_valid_mtu, partition};
use super::sys::{self, DeviceInfo, PortInfo};
use super::{VerbsError, VerbsOptions};
use crate::link::MAX_PATHS;
use crate::units::Rate;

/// A further port is paired with a peer's if their GIDs have this many bits in common, or as many as
/// those of the first pair have: an IPv4 /16, or an IPv6 /48.
const SAME_NETWORK_BITS: [u32; 2] = [96 + 16, 48];

/// A server's GID that has this many in common with its client's is taken before its socket's own.
const SAME_SUBNET_BITS: [u32; 2] = [96 + 24, 64];

/// Where on its host a connection begins.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Locality {
    /// The address of the handshake's socket.
    ip: IpAddr,
    /// The NUMA node of the thread.
    node: Option<u32>,
}

impl Locality {
    pub(crate) fn here(ip: IpAddr) -> Self {
        Self { ip, node: sys::current_node() }
    }
}

/// The local end of a path: a device, one of its ports and one of that port's GIDs.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(super) device: String,
    pub(super) port: u8,
    pub(super) gid_index: u8,
    pub(super) partition_index: u16,
    pub(crate) address: PortAddress,
    pub(super) rate: Rate,
    /// The device's NUMA node, on a host that has several.
    pub(super) node: Option<u32>,
}

impl Route {
    /// The route for a connection, followed by those of the other ports that it could be striped over.
    pub(crate) fn propose(
        devices: &[DeviceInfo],
        options: &VerbsOptions,
        here: Locality,
    ) -> Result<Vec<Self>, VerbsError> {
        let (first, mut others) = choose(devices, options, here, None)?;
        others
            .sort_by_key(|it| (it.is_far(here), Reverse(it.address.common_prefix(&first.address))));
        others.insert(0, first);
        Ok(distinct_ports(&others).into_iter().take(options.max_ports()).cloned().collect())
    }

    /// The route to each of a client's ports, if there is one. There always is to the first.
    pub(crate) fn answer(
        devices: &[DeviceInfo],
        options: &VerbsOptions,
        here: Locality,
        peers: &[PortAddress],
    ) -> Result<Vec<Option<Self>>, VerbsError> {
        let (first, mut others) = choose(devices, options, here, peers.first())?;
        let same_network = SAME_NETWORK_BITS[usize::from(!first.address.is_ipv4())];
        let least = first.address.common_prefix(&peers[0]).min(same_network);
        let mut routes = vec![Some(first)];
        for peer in &peers[1..] {
            let has_room = routes.iter().flatten().count() < options.max_ports();
            let reaches = |it: &&Self| {
                it.address.mismatch(peer).is_none() && it.address.common_prefix(peer) >= least
            };
            let found = (others.iter().filter(reaches))
                .filter(|_| has_room && peer.has_shared_queues && peers[0].has_shared_queues)
                .min_by_key(|it| (Reverse(it.nearness(peer)), it.is_far(here)))
                .cloned();
            others.retain(|it| found.as_ref().is_none_or(|found| !it.is_on_port_of(found)));
            routes.push(found);
        }
        Ok(routes)
    }

    /// Whether a client on this route should ask the server how many paths to make.
    pub(crate) fn wants_several_paths(&self) -> bool {
        self.address.has_shared_queues && self.address.members > 1
    }

    /// Whether a connection on it may have other paths too.
    pub(crate) fn can_stripe_to(&self, peer: &PortAddress) -> bool {
        self.address.has_shared_queues && peer.has_shared_queues
    }

    /// Names the NIC's port, which all routes through it share.
    pub(crate) fn port_name(&self) -> String {
        format!("{} port {}", self.device, self.port)
    }

    pub(super) fn is_on_port_of(&self, other: &Self) -> bool {
        (&self.device, self.port) == (&other.device, other.port)
    }

    fn is_far(&self, here: Locality) -> bool {
        self.node.zip(here.node).is_some_and(|(device, thread)| device != thread)
    }

    /// An InfiniBand GID ends in the port's serial number, which says nothing of where it is.
    fn nearness(&self, peer: &PortAddress) -> u32 {
        let most = if self.address.fabric == Fabric::InfiniBand { 64 } else { u32::MAX };
        self.address.common_prefix(peer).min(most)
    }
}

/// The first route through each port.
pub(crate) fn distinct_ports(routes: &[Route]) -> Vec<&Route> {
    let is_first = |(index, route): &(usize, &Route)| {
        !routes[..*index].iter().any(|earlier| earlier.is_on_port_of(route))
    };
    routes.iter().enumerate().filter(is_first).map(|(_, route)| route).collect()
}

/// For each path that a connection should have, the index of the client's port.
///
/// A queue pair keeps to one member of a bond, which may be picked by a hash. So a bond gets twice as
/// many paths as it has members.
pub(crate) fn plan_paths(routes: &[Option<Route>], peers: &[PortAddress]) -> Vec<usize> {
    let wanted = |index: usize| match &routes[index] {
        None => 0,
        Some(route) => match usize::from(route.address.members.max(peers[index].members)) {
            members @ 2.. if route.can_stripe_to(&peers[index]) => 2 * members,
            _ => 1,
        },
    };
    let rounds = (0..MAX_PATHS).flat_map(|round| (0..routes.len()).map(move |it| (round, it)));
    rounds.filter(|&(round, it)| round < wanted(it)).map(|(_, it)| it).take(MAX_PATHS).collect()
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

/// The best route, and those through other ports that a connection on it could use as well.
fn choose(
    devices: &[DeviceInfo],
    options: &VerbsOptions,
    here: Locality,
    peer: Option<&PortAddress>,
) -> Result<(Route, Vec<Route>), VerbsError> {
    let mut routes = Vec::new();
    let mut obstacles = Vec::new();
    let allowed = devices.iter().filter(|device| options.allows_device(&device.name));
    for outcome in allowed.flat_map(|device| device_routes(device, options, peer)) {
        match outcome {
            Ok(found) => routes.extend(found),
            Err(obstacle) => obstacles.push(obstacle),
        }
    }

    let best = routes.iter().min_by_key(|route| {
        let fitness = Fitness::of(&route.address, here.ip);
        let is_mismatched = peer.is_some_and(|peer| route.address.mismatch(peer).is_some());
        let nearness = peer.map(|peer| Reverse(route.nearness(peer)));
        let rate = Reverse(route.rate.bits_per_second() as u64);
        let subnet = SAME_SUBNET_BITS[usize::from(!route.address.is_ipv4())];
        let is_beside_peer = route.address.fabric == Fabric::RoceV2
            && peer.is_some_and(|peer| route.address.common_prefix(peer) >= subnet);
        (
            is_mismatched,
            !is_beside_peer,
            fitness != Fitness::SocketAddress,
            nearness,
            fitness,
            rate,
            route.is_far(here),
        )
    });
    let Some(mut first) = best.cloned() else {
        return Err(explain(obstacles, devices, options));
    };
    if let Some(mtu) = options.mtu.filter(|&mtu| !is_valid_mtu(mtu) || mtu > first.address.mtu) {
        return Err(VerbsError::InvalidMtu { mtu, port_mtu: first.address.mtu });
    }
    for route in routes.iter_mut().chain([&mut first]) {
        route.address.mtu = route.address.mtu.min(options.mtu.unwrap_or(u32::MAX));
    }
    // A slower port is likely to be a management network, and one without an address is unused.
    routes.retain(|route| {
        let (own, best) = (&route.address, &first.address);
        !route.is_on_port_of(&first)
            && route.can_stripe_to(best)
            && route.rate == first.rate
            && (own.fabric, own.is_ipv4()) == (best.fabric, best.is_ipv4())
            && Fitness::of(own, here.ip) < Fitness::LinkLocal
    });
    Ok((first, routes))
}

/// For each port that the options allow, its routes or why it has none.
fn device_routes(
    device: &DeviceInfo,
    options: &VerbsOptions,
    peer: Option<&PortAddress>,
) -> Vec<Result<Vec<Route>, VerbsError>> {
    let name = || device.name.clone();
    let routes = |port| port_routes(device, port, options, peer);
    match (&device.ports, options.port) {
        (Err(reason), _) => {
            vec![Err(VerbsError::UnusableDevice { device: name(), reason: reason.clone() })]
        }
        (Ok(ports), None) => ports.iter().map(routes).collect(),
        (Ok(ports), Some(number)) => vec![match ports.iter().find(|port| port.number == number) {
            Some(port) => routes(port),
            None => Err(VerbsError::UnknownPort { device: name(), port: number }),
        }],
    }
}

fn port_routes(
    info: &DeviceInfo,
    port: &PortInfo,
    options: &VerbsOptions,
    peer: Option<&PortAddress>,
) -> Result<Vec<Route>, VerbsError> {
    let device = info.name.clone();
    if !port.active {
        return Err(VerbsError::PortDown { device, port: port.number });
    }
    let Some((partition_index, partition_key)) = choose_partition(port, options, peer) else {
        let key = options.partition_key.unwrap_or(u16::MAX);
        return Err(VerbsError::UnknownPartition { device, port: port.number, key });
    };
    let routes: Vec<_> = (port.gids.iter())
        .filter(|entry| !entry.gid.is_unspecified())
        .filter(|entry| options.gid_index.is_none_or(|index| index == entry.index))
        .map(|entry| Route {
            device: device.clone(),
            port: port.number,
            gid_index: entry.index,
            partition_index,
            address: PortAddress {
                fabric: entry.fabric,
                gid: entry.gid,
                lid: port.lid,
                global: entry.fabric != Fabric::InfiniBand || port.needs_global_route,
                mtu: port.mtu,
                partition_key,
                members: port.members,
                has_shared_queues: info.has_shared_queues,
            },
            rate: options.rate.map_or(port.rate, |bits| Rate::from_bits_per_second(bits as f64)),
            node: info.node,
        })
        .collect();
    match options.gid_index {
        _ if !routes.is_empty() => Ok(routes),
        Some(index) => Err(VerbsError::UnknownGid { device, port: port.number, index }),
        None => Err(VerbsError::EmptyGidTable { device, port: port.number }),
    }
}

/// The entry of the port's key table: the peer's partition if it is there, and a full membership
/// before a limited one.
fn choose_partition(
    port: &PortInfo,
    options: &VerbsOptions,
    peer: Option<&PortAddress>,
) -> Option<(u16, u16)> {
    let differs = |key, other: Option<u16>| other.is_some_and(|it| partition(it) != partition(key));
    ((0..=u16::MAX).zip(port.partition_keys.iter().copied()))
        .filter(|&(_, key)| partition(key) != 0 && !differs(key, options.partition_key))
        .min_by_key(|&(_, key)| {
            (differs(key, peer.map(|it| it.partition_key)), key & FULL_MEMBER == 0)
        })
}

/// Reports the port that came closest to working, since it is the one that the user meant.
fn explain(
    obstacles: Vec<VerbsError>,
    devices: &[DeviceInfo],
    options: &VerbsOptions,
) -> VerbsError {
    let closest = obstacles.into_iter().min_by_key(|obstacle| match obstacle {
        VerbsError::EmptyGidTable { .. } | VerbsError::UnknownGid { .. } => 0,
        VerbsError::UnknownPartition { .. } => 0,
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
