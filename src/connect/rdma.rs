//! The steps of an `rdma` connection that both of its ends take. None blocks a runtime's thread,
//! which has the calls of other connections to carry.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::medium::{Medium, worker_count};
use super::shards::Shards;
use crate::link::verbs::{
    Devices, Locality, PortAddress, QueuePairAddress, Route, VerbsError, VerbsLink, decode_all,
    plan_paths,
};
use crate::link::{Link, LinkKind};
use crate::protocol::Role;
use crate::units::ConnectionId;
use crate::worker::{Refusal, Transport, TransportId, with_transport};

/// How often a connection asks whether the memory for it has been registered.
const GROWTH_POLL: Duration = Duration::from_millis(1);

/// Any failure may come of a change that the survey has missed.
fn doubt(error: VerbsError) -> String {
    Devices::forget();
    error.to_string()
}

async fn devices() -> Result<Devices, String> {
    match Devices::known() {
        Some(devices) => Ok(devices),
        None => spawn_blocking(Devices::survey).await.map_err(|it| it.to_string())?.map_err(doubt),
    }
}

/// A client's route, followed by those of the other ports that it could stripe over.
pub(super) async fn propose(endpoint: &Endpoint, ip: IpAddr) -> Result<Vec<Route>, String> {
    Route::propose(&devices().await?, &endpoint.config().verbs, Locality::here(ip)).map_err(doubt)
}

/// Opens the port of a server that takes nothing but `rdma`, so that it fails at once if it cannot.
/// This blocks, before the server has a connection.
pub(super) fn prepare_server(shards: &Shards, ip: IpAddr) -> Result<(), String> {
    let (devices, options) = (Devices::survey().map_err(doubt)?, &shards.whole().config().verbs);
    let routes = Route::propose(&devices, options, Locality::here(ip)).map_err(doubt)?;
    shards.prepare(Medium::Rdma(&routes[..1], 0))
}

async fn answer(
    endpoint: &Endpoint,
    ip: IpAddr,
    ports: &[PortAddress],
) -> Result<Vec<Option<Route>>, String> {
    let (devices, options) = (devices().await?, &endpoint.config().verbs);
    Route::answer(&devices, options, Locality::here(ip), ports).map_err(doubt)
}

/// For each path that a client with these `ports` should make, the index of its port.
pub(super) async fn plan(endpoint: &Endpoint, ip: IpAddr, ports: &[u8]) -> Result<Vec<u8>, String> {
    let ports = decode_all(ports).map_err(|error| error.to_string())?;
    let routes = answer(endpoint, ip, &ports).await?;
    Ok(plan_paths(&routes, &ports).into_iter().map(|index| index as u8).collect())
}

/// A server's route for each of the paths that its client has made.
pub(super) async fn routes_to(
    endpoint: &Endpoint,
    ip: IpAddr,
    paths: &[QueuePairAddress],
) -> Result<Vec<Route>, String> {
    let mut ports = Vec::new();
    paths.iter().for_each(|path| ports.extend((!ports.contains(&path.port)).then_some(path.port)));
    let routes = answer(endpoint, ip, &ports).await?;
    let route = |path: &QueuePairAddress| {
        let route = routes[ports.iter().position(|port| *port == path.port)?].clone()?;
        (paths.len() == 1 || route.can_stripe_to(&path.port)).then_some(route)
    };
    let routes: Option<_> = paths.iter().map(route).collect();
    routes.ok_or_else(|| "it has no port for one of the client's paths".into())
}

/// A worker's link of this `position` among those for `routes`, which is opened if there is none.
async fn transport(
    (endpoint, worker): (&Arc<Endpoint>, usize),
    routes: &[Route],
    position: usize,
) -> Result<TransportId, String> {
    if let Some(id) = Medium::Rdma(routes, position).find(endpoint, worker) {
        return Ok(id);
    }
    let (endpoint, routes) = (endpoint.clone(), routes.to_vec());
    let open = move || Medium::Rdma(&routes, position).transport(&endpoint, worker);
    spawn_blocking(open)
        .await
        .map_err(|error| error.to_string())?
        .inspect_err(|_| Devices::forget())
}

/// Admits a connection and makes its queue pairs. Also returns what the peer must know of them.
///
/// A link's queues have a fixed size. So when they are full another link is opened beside it, unless
/// the user has capped the memory.
pub(super) async fn admit(
    (endpoint, worker): (&Arc<Endpoint>, usize),
    routes: &[Route],
    role: Role,
    peer: String,
) -> Result<(Connection, Vec<QueuePairAddress>), String> {
    let (mut position, may_add) = (0, endpoint.config().verbs.pinned_bytes.is_none());
    loop {
        let permit = endpoint.connection_permit()?;
        let id = transport((endpoint, worker), routes, position).await?;
        let holds = |test: &dyn Fn(&VerbsLink) -> bool| {
            let look = |it: &mut Transport| it.link_as().is_some_and(|link| test(link));
            may_add && with_transport(endpoint.workers().get(worker), id, look)
        };
        if holds(&|link| link.usage().queue_pairs > 0 && !link.has_room_for(routes)) {
            position += 1;
            continue;
        }
        let peer = (peer.clone(), LinkKind::Rdma);
        let connection = match Connection::admit_on((endpoint, worker, id), role, peer, permit) {
            Ok(connection) => connection,
            Err(Refusal::NotYet) => {
                sleep(GROWTH_POLL).await;
                continue;
            }
            Err(Refusal::Full(1..)) if holds(&VerbsLink::is_fully_grown) => {
                position += 1;
                continue;
            }
            Err(refusal) => return Err(refusal.to_string()),
        };
        match with_link(&connection, |link, id| link.create(id, routes)) {
            Ok(creating) => return Ok((connection, creating.await.map_err(doubt)?)),
            // Connections that are still being made have taken the last places.
            Err(VerbsError::TooManyConnections { limit })
                if may_add && limit as usize >= routes.len() =>
            {
                position += 1;
            }
            Err(error) => return Err(error.to_string()),
        }
    }
}

/// The same for a client, on the worker that has the fewest connections or failing that on the first.
pub(super) async fn admit_anywhere(
    endpoint: &Arc<Endpoint>,
    routes: &[Route],
    client: String,
) -> Result<(Connection, Vec<QueuePairAddress>), String> {
    let worker = endpoint.workers().emptiest(worker_count(endpoint, LinkKind::Rdma));
    match admit((endpoint, worker), routes, Role::Server, client.clone()).await {
        Err(_) if worker > 0 => admit((endpoint, 0), routes, Role::Server, client).await,
        outcome => outcome,
    }
}

/// Joins a connection's queue pairs to the peer's. A client does so after its server.
pub(super) async fn join(
    connection: &Connection,
    peers: &[QueuePairAddress],
    role: Role,
) -> Result<(), String> {
    let joining = with_link(connection, |link, id| link.join(id, peers, role == Role::Client));
    joining.map_err(|error| error.to_string())?.await.map_err(doubt)
}

/// A link that has failed as a whole may have been retired while the connection was on its way there.
fn with_link<T>(
    connection: &Connection,
    work: impl FnOnce(&mut VerbsLink, ConnectionId) -> Result<T, VerbsError>,
) -> Result<T, VerbsError> {
    let retired = || VerbsError::Broken("it has been closed".into());
    connection.update(|transport, id| work(transport.link_as().ok_or_else(retired)?, id))
}

/// How many paths of a striped connection work now, and how many have at best.
pub(super) fn live_paths(transport: &mut Transport, id: ConnectionId) -> Option<(usize, usize)> {
    transport.link_as::<VerbsLink>()?.live_paths(id)
}
