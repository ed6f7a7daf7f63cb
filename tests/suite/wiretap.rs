//! What someone between two ends can see, and what comes of changing it.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tonic::Code;
use weir_rpc::{AttachmentBuffer, Attachments, Channel, LinkKind, native};
use weir_tests::Path;
use weir_tests::pki::{Authority, ServerTls};

use crate::security::{secure, serve};
use crate::support::*;

once!(
    nothing_readable_crosses_tcp,
    keys_rotate_on_each_lane_and_in_each_direction,
    a_changed_replayed_or_reordered_packet_closes_the_connection,
);

const SECRET: &[u8] = b"the combination is 12345";
/// Between the calls that give a tap something to change.
const PAUSE: Duration = Duration::from_millis(10);

/// Echoes the secret on both lanes, and in an attachment that could be lent.
pub(crate) async fn tell_the_secret(channel: Channel) {
    let mut buffer = AttachmentBuffer::new(SECRET.len() * 1500);
    buffer.copy_from_slice(&SECRET.repeat(1500));
    let (attachment, mut request) = (buffer.freeze(), tonic::Request::new(echo(8)));
    request.extensions_mut().insert(Attachments::from_iter([attachment.clone()]));
    let reply = Client::new(Path::Native, channel.clone()).unary(request).await.unwrap();
    assert!(reply.extensions().get::<Attachments>().unwrap()[0] == attachment);

    let client = native::Client::new(channel);
    for message in [SECRET.into(), SECRET.repeat(300)].map(Bytes::from) {
        assert_eq!(client.raw(&ECHO, message.clone()).await.unwrap(), message);
    }
}

/// Whether the message, the method's name and the client's name are among these bytes.
pub(crate) fn readable_in(bytes: &[u8]) -> [bool; 3] {
    [SECRET, b"suite.Bytes", b"alice.test"].map(|it| bytes.windows(it.len()).any(|at| at == it))
}

/// One lane in one direction.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    ShortUp,
    ShortDown,
    BulkUp,
    BulkDown,
}

const WAYS: [Way; 4] = [Way::ShortUp, Way::ShortDown, Way::BulkUp, Way::BulkDown];

#[derive(Clone, Copy, Debug)]
enum Change {
    Flip,
    /// In a chunk that is its body, which is opened apart from its header.
    FlipMiddle,
    Cut,
    /// Sends the last packet again first.
    Replay,
    /// Sends the next packet first.
    Swap,
}

#[derive(Default)]
struct Record {
    bytes: Vec<u8>,
    epochs: [u8; 4],
    next_change: Option<(Way, Change)>,
}

/// A proxy for one `tcp` connection, which therefore has both lanes on one socket.
struct Tap(SocketAddr, Arc<Mutex<Record>>);

impl Tap {
    async fn before(server: SocketAddr) -> Self {
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
        let tap = Self(listener.local_addr().unwrap(), Arc::default());
        let record = tap.1.clone();
        tokio::spawn(async move {
            let near = listener.accept().await.unwrap().0;
            let far = TcpStream::connect(server).await.unwrap();
            near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
            let (near, far) = (near.into_split(), far.into_split());
            tokio::spawn(relay(near.0, far.1, [Way::ShortUp, Way::BulkUp], record.clone()));
            tokio::spawn(relay(far.0, near.1, [Way::ShortDown, Way::BulkDown], record));
        });
        tap
    }
}

async fn relay(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    ways: [Way; 2],
    record: Arc<Mutex<Record>>,
) -> io::Result<()> {
    let (mut last, mut held) = <([Option<Vec<u8>>; 2], [Option<Vec<u8>>; 2])>::default();
    // The top bit of a length is the lane.
    let framed = |lane: usize, packet: Vec<u8>| {
        let mut bytes = wire::with_length(&packet);
        bytes[3] |= (lane as u8) << 7;
        bytes
    };
    for count in 0.. {
        // The sender may have no credit for another packet until the one that is held has arrived.
        if let Some(lane) = held.iter().position(Option::is_some)
            && timeout(PAUSE * 50, from.peek(&mut [0])).await.is_err()
        {
            to.write_all(&framed(lane, held[lane].take().unwrap())).await?;
            record.lock().unwrap().next_change = Some((ways[lane], Change::Swap));
        }
        let mut start = [0; 4];
        from.read_exact(&mut start).await?;
        // No packet is so long that its length could be taken for a TLS record's version.
        let out = if count == 0 || start[1..3] == [3, 3] {
            let low = from.read_u8().await?;
            let body = read(&mut from, u16::from_be_bytes([start[3], low]).into()).await?;
            [&start[..], &[low], &body].concat()
        } else {
            let lane = usize::from(start[3] >> 7);
            let mut packet = read(&mut from, u32::from_le_bytes(start) & (u32::MAX >> 1)).await?;
            record.lock().unwrap().epochs[ways[lane] as usize] = packet[1];
            let change = record.lock().unwrap().next_change.take_if(|(on, _)| *on == ways[lane]);
            let (before, mut first) = (last[lane].replace(packet.clone()), None);
            match change.map(|(_, change)| change) {
                None => {}
                Some(Change::Flip) => packet[4] ^= 1,
                Some(Change::FlipMiddle) => {
                    let middle = packet.len() / 2;
                    packet[middle] ^= 1;
                }
                Some(Change::Cut) => packet.truncate(packet.len() - 1),
                Some(Change::Replay) => first = before,
                Some(Change::Swap) => {
                    held[lane] = Some(packet);
                    continue;
                }
            }
            let packets = first.into_iter().chain([packet]).chain(held[lane].take());
            packets.flat_map(|packet| framed(lane, packet)).collect()
        };
        record.lock().unwrap().bytes.extend(&out);
        to.write_all(&out).await?;
    }
    Ok(())
}

async fn read(from: &mut OwnedReadHalf, length: u32) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    from.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn nothing_readable_crosses_tcp() {
    let authority = Authority::new("ours");
    let tls = ServerTls { unencrypted_on: Some("tcp".into()), ..authority.server() };
    let server = serve(LinkKind::Tcp, tls).await;
    let client = authority.client("alice.test");
    // The second shows that the tap would have seen them.
    for (tls, readable) in
        [(client.clone(), [false; 3]), (client.unencrypted_on(LinkKind::Tcp), [true, true, false])]
    {
        let tap = Tap::before(server.address()).await;
        tell_the_secret(connect(LinkKind::Tcp, secure(tap.0, tls)).await).await;
        let bytes = &tap.1.lock().unwrap().bytes;
        assert_eq!(readable_in(bytes), readable);
        assert!(!bytes.windows(4).any(|start| start == b"WEIR"), "a handshake went round TLS");
    }
}

async fn keys_rotate_on_each_lane_and_in_each_direction() {
    let authority = Authority::new("ours");
    let server = serve(LinkKind::Tcp, authority.server()).await;
    let tap = Tap::before(server.address()).await;
    let channel = connect(LinkKind::Tcp, secure(tap.0, authority.client("alice.test"))).await;
    assert_eq!(tap.1.lock().unwrap().epochs, [0; 4]);
    let client = Client::new(Path::Native, channel);
    for size in [8; 256].into_iter().chain([MIB; 5]) {
        client.assert_echoes(size).await;
    }
    assert_eq!(tap.1.lock().unwrap().epochs, [1; 4]);
}

async fn a_changed_replayed_or_reordered_packet_closes_the_connection() {
    let authority = Authority::new("ours");
    let server = serve(LinkKind::Tcp, authority.server()).await;
    let direct = secure(server.address(), authority.client("bob.test"));
    let bystander = Client::new(Path::Native, connect(LinkKind::Tcp, direct).await);
    let changes = [Change::Flip, Change::FlipMiddle, Change::Cut, Change::Replay, Change::Swap];
    for (way, change) in WAYS.into_iter().flat_map(|way| changes.map(|change| (way, change))) {
        println!("{way:?} {change:?}");
        let tap = Tap::before(server.address()).await;
        let channel = connect(LinkKind::Tcp, secure(tap.0, authority.client("alice.test"))).await;
        let client = Client::new(Path::Native, channel);
        let mut waiting = client.download(wait("never")).await.unwrap().into_inner();
        waiting.assert_next(8).await;

        tap.1.lock().unwrap().next_change = Some((way, change));
        let traffic = async {
            loop {
                tokio::spawn(client.unary(echo(10 * KIB)));
                sleep(PAUSE).await;
            }
        };
        let status = tokio::select! {
            biased;
            next = waiting.next() => failure(next, Code::Unavailable),
            never = traffic => never,
        };
        let lane = if matches!(way, Way::ShortUp | Way::ShortDown) { "short" } else { "bulk" };
        assert_mentions(status.message(), &[&format!("{lane} lane failed authentication")]);
    }
    server.until_logged(&["WARN", "short lane failed authentication"]).await;
    bystander.assert_echoes(100 * KIB).await;
    server.until(|report| report.connections == 1 && report.live_calls == 0).await;
}
