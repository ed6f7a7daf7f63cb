//! RPC mode: each flow is a call, and every host runs the protocol that ships.

mod host;
mod wiring;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::host::{Application, Delivery, Host};
use self::wiring::{End, EndId, HostWire};
use super::fabric::{Class, Completion, Fabric};
use super::scenario::Flow;
use super::simulation::{Ending, Hosts};
use super::topology::{NodeId, Topology};
use super::{Result, ensure};
use crate::congestion::{Controller, Path};
use crate::protocol::{CloseReason, Event, Inbound, Limits, MAX_INLINE_BYTES, Role};
use crate::units::{Lane, Rate};

const MAX_CALL_BYTES: u64 = 64 << 20;
const MAX_CONNECTIONS: usize = 50_000;
/// The protocol really reassembles messages, so those that have partly arrived take memory.
const MAX_REASSEMBLY_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RpcConfig {
    /// Replies are as large as their requests.
    pub(super) echo: bool,
    /// Both lanes share the switches' queues.
    pub(super) one_class: bool,
    /// A host wakes up to this long after a packet arrives.
    pub(super) host_jitter: Duration,
    /// The line rate and round trip that links claim, if they stand for live ones.
    pub(super) estimate: Option<(Rate, Duration)>,
}

/// The connection that carries one host's calls to another.
#[derive(Default)]
struct Pair {
    client: Option<EndId>,
    large_calls: u32,
}

pub(super) struct RpcHosts {
    config: RpcConfig,
    topology: Arc<Topology>,
    controller: Arc<dyn Controller>,
    pairs: BTreeMap<(u32, u32), Pair>,
    /// By node. A host is made when it first connects, and its index is its timer's token.
    hosts: Vec<Option<Box<Host>>>,
    ends: Vec<End>,
    application: Application,
    chunk_bytes: u64,
    packet: Vec<u8>,
    random: fastrand::Rng,
}

fn is_large(flow: &Flow) -> bool {
    flow.bytes > MAX_INLINE_BYTES as u64
}

impl RpcHosts {
    pub(super) fn new(
        config: RpcConfig,
        topology: Arc<Topology>,
        controller: Arc<dyn Controller>,
        flows: &[Flow],
        seed: u64,
    ) -> Result<Self> {
        let largest = flows.iter().map(|flow| flow.bytes).max().unwrap_or(0);
        ensure!(largest <= MAX_CALL_BYTES, "a call of {largest} bytes is past the limit of 64MiB");
        let mut pairs = BTreeMap::<_, Pair>::new();
        for flow in flows {
            let pair = pairs.entry((flow.from.0, flow.to.0)).or_default();
            pair.large_calls += u32::from(is_large(flow));
            ensure!(
                pairs.len() <= MAX_CONNECTIONS,
                "the connections are past the limit of {MAX_CONNECTIONS}"
            );
        }
        Ok(Self {
            config,
            controller,
            pairs,
            hosts: topology.nodes().map(|_| None).collect(),
            topology,
            ends: Vec::new(),
            application: Application {
                payload: Application::payload_for(largest),
                echo: config.echo,
                endings: VecDeque::new(),
                consumed_bytes: 0,
            },
            chunk_bytes: 0,
            packet: Vec::new(),
            random: fastrand::Rng::with_seed(!seed),
        })
    }

    fn open_end(&mut self, fabric: &mut Fabric, node: NodeId, peer: NodeId, role: Role) -> EndId {
        let exact = fabric.path(self.topology.uplink(node), 0);
        let path =
            self.config.estimate.map_or(exact, |(rate, rtt)| Path::new(rate, rtt, exact.mtu));
        let host = self.hosts[node.index()]
            .get_or_insert_with(|| Box::new(Host::new(path, self.controller.clone())));
        let short_class = if self.config.one_class { Class::DATA } else { Class::SHORT };
        let end = EndId(self.ends.len());
        host.ends.push(end);
        self.ends.push(End {
            host: node,
            id: host.protocol.admit(role),
            qps: [short_class, Class::DATA].map(|class| fabric.open(node, peer, class)),
            sent: Default::default(),
            chunk_bytes: 0,
        });
        end
    }

    /// Opens a connection, and runs the fabric until its probes have crossed.
    fn connect(&mut self, fabric: &mut Fabric, from: NodeId, to: NodeId) -> Option<EndId> {
        let client = self.open_end(fabric, from, to, Role::Client);
        let server = self.open_end(fabric, to, from, Role::Server);
        let id = self.ends[client.0].id?;
        self.host(from)?.protocol.start_probing(id, Limits::default().max_calls);
        self.serve(fabric, from);
        while !self.host(from)?.protocol.accepts_calls(id) {
            let completion = fabric.poll()?;
            self.handle(fabric, completion);
            self.ends[client.0].id?;
        }
        self.ends[server.0].chunk_bytes = 0;
        Some(client)
    }

    fn host(&mut self, node: NodeId) -> Option<&mut Host> {
        self.hosts[node.index()].as_deref_mut()
    }

    fn pair(&self, flow: &Flow) -> &Pair {
        &self.pairs[&(flow.from.0, flow.to.0)]
    }

    fn deliver(&mut self, fabric: &mut Fabric, sender: EndId, lane: Lane, marked: bool) {
        let Some(parcel) = self.ends[sender.0].sent[lane.index()].pop_front() else { return };
        let (end, jitter) = (sender.peer(), self.config.host_jitter);
        let node = self.ends[end.0].host;
        let Some(host) = &mut self.hosts[node.index()] else { return };
        host.inbox.push_back(Delivery { end, lane, parcel, marked });
        if jitter.is_zero() {
            self.wake(fabric, node);
        } else if host.inbox.len() == 1 {
            fabric.set_timer(fabric.now() + jitter.mul_f64(self.random.f64()), node.0);
        }
    }

    /// The host takes in all that has arrived.
    fn wake(&mut self, fabric: &mut Fabric, node: NodeId) {
        let Some(host) = &mut self.hosts[node.index()] else { return };
        while let Some(Delivery { end, lane, parcel, marked }) = host.inbox.pop_front() {
            let end = &mut self.ends[end.0];
            let Some(connection) = end.id else { continue };
            end.chunk_bytes += parcel.body_bytes as u64;
            self.chunk_bytes += parcel.body_bytes as u64;
            self.packet.clear();
            self.packet.extend_from_slice(&parcel.head);
            self.packet.extend_from_slice(&self.application.payload[..parcel.body_bytes]);
            let packet =
                Inbound { connection, lane, bytes: &self.packet, marked, backlog_bytes: 0 };
            host.protocol.handle_packet(fabric.now(), packet);
        }
        self.serve(fabric, node);
    }

    /// Runs a host until it has nothing more to do now.
    fn serve(&mut self, fabric: &mut Fabric, node: NodeId) {
        let now = fabric.now();
        let Some(host) = &mut self.hosts[node.index()] else { return };
        host.handle_time(now);
        loop {
            while let Some(event) = host.protocol.poll_event() {
                match event {
                    Event::Incoming { call, .. } => {
                        host.accept(call);
                        host.advance(now, call, &mut self.application);
                    }
                    Event::Readable(call) | Event::Failed(call) => {
                        host.advance(now, call, &mut self.application);
                    }
                    Event::Closed(id, _) => {
                        host.protocol.handle_released(id);
                        let end = &mut self.ends[host.ends[id.index()].0];
                        end.id = None;
                        end.qps.into_iter().for_each(|qp| fabric.close(qp));
                    }
                    _ => {}
                }
            }
            if !host.protocol.wants_transmit() {
                break;
            }
            let mut wire = HostWire { fabric, ends: &mut self.ends, own_ends: &host.ends };
            host.protocol.transmit(now, &mut wire);
        }
        host.alarm.take_if(|alarm| *alarm <= now);
        if let Some(time) = host.protocol.next_timeout()
            && host.alarm.is_none_or(|alarm| time < alarm)
        {
            host.alarm = Some(time);
            fabric.set_timer(time, node.0);
        }
    }

    fn cut(&mut self, fabric: &mut Fabric, end: EndId) {
        let End { host: node, id, .. } = self.ends[end.0];
        if let Some((host, id)) = self.host(node).zip(id) {
            host.protocol.close(id, CloseReason::Link("out of retries".into()));
            self.serve(fabric, node);
        }
    }
}

impl Hosts for RpcHosts {
    /// Connects one pair at a time, so that probes leave no congestion behind.
    fn warm_up(&mut self, fabric: &mut Fabric) -> std::result::Result<(), String> {
        let mut pairs = std::mem::take(&mut self.pairs);
        for (&(from, to), pair) in &mut pairs {
            pair.client = self.connect(fabric, NodeId(from), NodeId(to));
            if pair.client.is_none() {
                return Err(format!("host {from} could not connect to host {to}"));
            }
        }
        (self.pairs, self.chunk_bytes) = (pairs, 0);
        Ok(())
    }

    fn start(&mut self, fabric: &mut Fabric, index: usize, flow: &Flow) -> Duration {
        let client = self.pair(flow).client.map(|end| &self.ends[end.0]);
        let open = client.and_then(|end| Some((end.id?, end.qps[Lane::Bulk.index()])));
        let Some(((id, qp), host)) = open.zip(self.hosts[flow.from.index()].as_mut()) else {
            self.application.endings.push_back(Ending::Failed(index));
            return Duration::ZERO;
        };
        host.call(fabric.now(), id, index, flow.bytes, &self.application);
        self.serve(fabric, flow.from);
        let request = fabric.ideal_time(qp, flow.bytes);
        let echo = request.saturating_sub(fabric.ideal_time(qp, 1));
        if self.config.echo { request + echo } else { request }
    }

    fn handle(&mut self, fabric: &mut Fabric, completion: Completion) {
        match completion {
            Completion::Delivered { tag, marked } => {
                let (sender, lane) = EndId::from_tag(tag);
                self.deliver(fabric, sender, lane, marked);
            }
            Completion::Failed { tag } => {
                let (end, _) = EndId::from_tag(tag);
                self.cut(fabric, end);
                self.cut(fabric, end.peer());
            }
            Completion::Timer(node) => self.wake(fabric, NodeId(node)),
            Completion::Acknowledged { .. } | Completion::Busy => {}
        }
    }

    fn poll_ending(&mut self) -> Option<Ending> {
        self.application.endings.pop_front()
    }

    fn can_watch(&self, flow: &Flow) -> bool {
        is_large(flow) && self.pair(flow).large_calls == 1
    }

    fn received_bytes(&self, _: &mut Fabric, _: usize, flow: &Flow) -> Option<u64> {
        Some(self.ends[self.pair(flow).client?.peer().0].chunk_bytes)
    }

    fn past_limits(&self) -> Option<String> {
        let held = self.chunk_bytes.saturating_sub(self.application.consumed_bytes);
        (held > MAX_REASSEMBLY_BYTES)
            .then(|| "messages that have partly arrived hold more than the limit of 1GiB".into())
    }
}
