//! What the model of the NIC's cache takes from the multiplexer's own code.

use std::sync::Arc;
use std::time::Instant;

use super::rig::{CLIENTS, Rig, SERVERS};
use crate::benchmarks::Case;
use crate::link::shm::segment::{Area, Descriptor, Kind, MultiplexerSegment, ProcessSegment};
use crate::units::Lane;

const PROCESSES: usize = 32;
const PACKET: [u8; 64] = [7; 64];

/// The cost of a packet's visit to a multiplexer, and that of crossing a ring.
pub fn multiplexer() -> Vec<Case> {
    vec![visit(), ring_hop()]
}

/// Each of a host's processes sends one packet, which visits two switches. Only their turns are timed,
/// with the system calls of the sockets that stand where a NIC would.
fn visit() -> Case {
    let (mut rig, mut payload) = (Rig::new(), Vec::new());
    let pair = |tenant| {
        let (mut client, mut server) = (rig.attach(CLIENTS, tenant), rig.attach(SERVERS, tenant));
        rig.connect(&mut client, &mut server, 0);
        (client, server)
    };
    let mut pairs: Vec<_> = (0..PROCESSES as u64).map(pair).collect();
    Case::timing_itself("visit".into(), 2 * PROCESSES, move || {
        pairs.iter_mut().for_each(|(client, _)| assert!(client.send(Lane::Short, 0, &PACKET)));
        let started = Instant::now();
        assert!(rig.turn(CLIENTS) && rig.turn(SERVERS));
        let elapsed = started.elapsed();
        pairs.iter_mut().for_each(|(_, server)| assert!(server.receive(&mut payload).is_some()));
        elapsed
    })
}

/// A packet goes to another thread, which polls all the processes' segments, and comes back.
fn ring_hop() -> Case {
    let create = |_| MultiplexerSegment::create().expect("there is memory");
    let (mut segments, mut files): (Vec<_>, Vec<_>) = (0..PROCESSES).map(create).unzip();
    let mut own = ProcessSegment::map(files.swap_remove(0)).expect("it is a segment");
    let alive = Arc::new(());
    let (watch, mut packet) = (Arc::downgrade(&alive), PACKET);
    let mut reflect = Some(move || {
        while watch.strong_count() > 0 {
            for segment in &mut segments {
                if let Ok(Some(request)) = segment.receive() {
                    segment
                        .memory()
                        .read(Area::PacketsOut.packet_offset(0, PACKET.len()), &mut packet);
                    assert!(segment.has_room());
                    segment.send_with(request, &packet);
                    segment.flush();
                }
            }
        }
    });
    Case::new("ring-hop".into(), 2, move || {
        let _alive = &alive;
        reflect.take().map(std::thread::spawn);
        own.fill(Lane::Short, 0, &PACKET, &[]);
        own.send(Descriptor::new(Kind::Packet, 0));
        own.flush();
        let reply =
            std::iter::repeat_with(|| own.receive()).find_map(|it| it.expect("it is valid"));
        own.memory().read(reply.expect("it waits for one").offset as usize, &mut packet);
        assert_eq!(packet, PACKET);
    })
}
