//! What keepalive needs from outside the protocol: that an endpoint answers pings while its runtime
//! is blocked or paused, and that the kernel watches the connections which are idle.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::net::TcpStream;

use super::Endpoint;
use super::place::PortId;
use super::port::Incoming;

/// How often the stand-in looks at every endpoint.
const ROUND: Duration = Duration::from_millis(250);
/// It stands in for a driver whose tick is this late.
const ABSENT_AFTER: Duration = Duration::from_millis(500);
const KERNEL_PROBES: u32 = 5;
/// The longest time that Linux takes for `TCP_KEEPIDLE` and `TCP_KEEPINTVL`.
const MAX_KERNEL_TIME: Duration = Duration::from_secs(32_767);

/// The endpoints that the stand-in looks after. Its thread runs for as long as there are any.
static ENDPOINTS: Mutex<Vec<Weak<Endpoint>>> = Mutex::new(Vec::new());

/// Has the process's one stand-in thread poll the endpoint's links whenever its driver does not.
pub(super) fn enlist(endpoint: &Arc<Endpoint>) {
    if endpoint.config.limits.keepalive.interval.is_none() || endpoint.host().is_simulated() {
        return;
    }
    let mut endpoints = ENDPOINTS.lock();
    if endpoints.is_empty()
        && let Err(error) = std::thread::Builder::new().name("weir-stand-in".into()).spawn(stand_in)
    {
        return tracing::warn!(%error, "no thread will answer pings while the runtime is blocked");
    }
    endpoints.push(Arc::downgrade(endpoint));
}

fn stand_in() {
    loop {
        std::thread::sleep(ROUND);
        let mut enlisted = ENDPOINTS.lock();
        enlisted.retain(|endpoint| endpoint.strong_count() > 0);
        if enlisted.is_empty() {
            return;
        }
        let endpoints = enlisted.clone();
        drop(enlisted);
        for endpoint in endpoints.iter().filter_map(Weak::upgrade) {
            // Wakers and sent messages are users' code, and other endpoints depend on this thread.
            let _ = catch_unwind(AssertUnwindSafe(move || endpoint.poll_if_unattended()));
        }
    }
}

impl Endpoint {
    /// Calls that arrive meanwhile wait for the driver, so no handler runs here.
    fn poll_if_unattended(&self) {
        let _runtime = self.runtime.enter();
        let now = self.now();
        // They hold user code, which must not be dropped under the lock.
        let _given_up = self.with(|state| {
            if !state.driver.is_late_by(now, ABSENT_AFTER) || state.driver.has_stopped() {
                return VecDeque::new();
            }
            let now = state.advance(now);
            state.stand_in(now);
            for index in PortId::all(&state.ports) {
                state.ports[index].receive_unprompted(now);
                state.settle(index, true);
            }
            state.wake_driver();
            // A call that has failed has given its slot back, so these could pile up without end.
            let has_failed = |call: &Incoming| {
                let protocol = &mut state.ports[call.place.port].protocol;
                protocol.failure(call.place.key).is_some() && protocol.release(call.place.key)
            };
            let (failed, waiting) = state.incoming.drain(..).partition(has_failed);
            state.incoming = waiting;
            failed
        });
    }

    /// Has the kernel find out if the peer's host vanishes while the connection is idle. The peer's
    /// kernel answers, so neither process is woken.
    pub(super) fn keep_alive(&self, socket: &TcpStream) {
        let limits = self.config.limits.keepalive;
        let Some(interval) = limits.interval else { return };
        let in_range = |time: Duration| time.clamp(Duration::from_secs(1), MAX_KERNEL_TIME);
        let enable = || -> io::Result<()> {
            if socket.peer_addr()?.ip().to_canonical().is_loopback() {
                return Ok(());
            }
            sockopt::set_tcp_keepidle(socket, in_range(interval.saturating_add(limits.timeout)))?;
            sockopt::set_tcp_keepintvl(socket, in_range(limits.timeout / KERNEL_PROBES))?;
            sockopt::set_tcp_keepcnt(socket, KERNEL_PROBES)?;
            Ok(sockopt::set_socket_keepalive(socket, true)?)
        };
        if let Err(error) = enable() {
            tracing::debug!(%error, "cannot turn on TCP keepalive");
        }
    }
}

/// Whether a socket's error says that its path is gone, as opposed to its peer.
pub(super) fn is_path_failure(error: &io::Error) -> bool {
    use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}
