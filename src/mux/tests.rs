//! A running multiplexer: its threads, and callers that do not keep to the rules.

use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::codec::Raw;
use crate::connect::handshake;
use crate::connect::sessions::ask;
use crate::connect::sessions::control::{Ask, Attach, Open, Response};
use crate::link::shm::receive_file;
use crate::link::shm::segment::{Area, CHUNK_BYTES, Descriptor, Kind, ProcessSegment};
use crate::{Channel, LinkKind, Method, Multiplexer, Server, native};

static ECHO: Method = Method::from_static("/test.Bytes/Echo");

async fn bind(path: &Path) -> Multiplexer {
    Multiplexer::builder(path).link(LinkKind::Tcp).threads(2).bind("127.0.0.1:0").await.unwrap()
}

/// Starts a server that uses the multiplexer at `far`, and returns a client that uses that at `near`.
async fn connect(near: &Path, far: &Path) -> native::Client {
    let echo = native::Service::new("test.Bytes").raw("Echo", |bytes| async { Ok(bytes) });
    let server = Server::builder().multiplexer(far).add_native_service(echo);
    let server = server.bind("127.0.0.1:0").await.unwrap();
    let channel = Channel::builder(server.local_addr()).multiplexer(near).connect_lazy();
    tokio::spawn(server.serve());
    let client = native::Client::new(channel);
    assert_echoes(&client).await;
    client
}

/// Starts a multiplexer, and a server and a client that use it.
async fn start(path: &Path) -> native::Client {
    tokio::spawn(bind(path).await.serve());
    connect(path, path).await
}

async fn assert_echoes(client: &native::Client) {
    let request = Bytes::from(vec![7; 50_000]);
    let reply = client.unary::<Raw, _, Bytes>(&ECHO, tonic::Request::new(request.clone())).await;
    assert!(*reply.unwrap().get_ref() == request);
}

/// Returns the socket, the segment, and what rings the multiplexer's doorbell.
async fn attach(path: &Path, group: u32) -> (UnixStream, ProcessSegment, impl Fn() + use<>) {
    let (socket, _) = ask(path, Ask::Attach(Attach { group, endpoint: 99 })).await.unwrap();
    let segment = ProcessSegment::map(receive_file(&socket).await.unwrap()).unwrap();
    let eventfd = receive_file(&socket).await.unwrap();
    (socket, segment, move || _ = rustix::io::write(&eventfd, &1_u64.to_ne_bytes()))
}

const LINGER: Duration = Duration::from_secs(60);

/// Sends a byte with `count` sockets whose closing takes [`LINGER`], unless the result is dropped.
fn send_lingering_sockets(socket: &UnixStream, count: usize) -> Vec<TcpStream> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = |_| {
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.set_nonblocking(true).unwrap();
        while stream.write(&[0; 64 << 10]).is_ok() {}
        rustix::net::sockopt::set_socket_linger(&stream, Some(LINGER)).unwrap();
        (stream, listener.accept().unwrap().0)
    };
    let (streams, peers): (Vec<_>, Vec<_>) = (0..count).map(connect).unzip();
    let files: Vec<_> = streams.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); 256];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[1])], &mut control, SendFlags::empty()).unwrap();
    peers
}

/// The multiplexer answers requests on the test's only thread, so the calls need that one too.
#[tokio::test]
async fn descriptors_that_are_slow_to_close_hold_up_no_calls_on_whatever_socket_they_come() {
    let cases = ["attached", "registered", "new"].map(|kind| [(kind, 1), (kind, 8)]);
    let tests = cases.as_flattened().iter().map(async |&(kind, count)| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("mux");
        let client = start(&path).await;
        let socket = match kind {
            "attached" => attach(&path, 0).await.0,
            "registered" => ask(&path, Ask::Register(1)).await.unwrap().0,
            _ => UnixStream::connect(&path).await.unwrap(),
        };
        let (_peers, sent_at) = (send_lingering_sockets(&socket, count), Instant::now());
        for _ in 0..10 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            assert_echoes(&client).await;
        }
        assert!(sent_at.elapsed() < LINGER, "{count} on a socket that is {kind}");
    });
    join_all(tests).await;
}

#[tokio::test]
async fn sockets_that_are_slow_to_close_take_one_thread_however_many_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mux");
    let client = start(&path).await;
    let mut peers = Vec::new();
    for port in 1..=12 {
        let (mut socket, _) = ask(&path, Ask::Register(port)).await.unwrap();
        peers.push(send_lingering_sockets(&socket, 1));
        assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
    }
    assert_echoes(&client).await;
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|it| std::fs::read_to_string(it.path().join("comm")).ok());
    // An earlier one may not quite have ended.
    assert!(names.filter(|name| name.trim() == "weir-close").count() <= 2);
}

#[tokio::test]
async fn a_request_in_another_protocol_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mux");
    let client = start(&path).await;
    let mut socket = UnixStream::connect(&path).await.unwrap();
    socket.write_all(b"GET ").await.unwrap();
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).await.unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("it speaks HTTP/1"));
    assert_echoes(&client).await;
}

#[tokio::test]
async fn a_process_that_writes_nonsense_into_its_segment_is_detached_and_harms_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mux");
    let client = start(&path).await;
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (socket, segment, ring) = attach(&path, 0).await;
        while !matches!(socket.try_read(&mut [0; 64]), Ok(0)) {
            let junk: Vec<u8> = (0..24 << 10).map(|_| random.u8(..)).collect();
            segment.memory().write(0, &junk, &[]);
            ring();
            assert_echoes(&client).await;
        }
    }
    while Multiplexer::stats_of(&path).await.unwrap().endpoints > 1 {}
    assert_eq!(Multiplexer::stats_of(&path).await.unwrap().sessions, 2);
}

#[tokio::test]
async fn a_session_needs_a_ticket() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mux");
    let client = start(&path).await;
    let (_expecting, expected) = ask(&path, Ask::Expect(())).await.unwrap();
    let address = format!("127.0.0.1:{}", expected.port);
    let guess = Open { address, ticket: vec![0; 16], could_use_shm: false };
    let (_request, response) = ask(&path, Ask::Open(guess)).await.unwrap();
    let offer = response.session.unwrap();
    let (_socket, mut segment, ring) = attach(&path, offer.group).await;
    segment.send(Descriptor { key: offer.claim, ..Descriptor::new(Kind::Begin, 9) });
    ring();
    while !segment.has_descriptor() {
        tokio::task::yield_now().await;
    }
    assert!(segment.receive().unwrap().is_some_and(|it| (it.kind, it.handle) == (Kind::End, 9)));
    assert_echoes(&client).await;
}

#[tokio::test]
async fn a_thread_starts_under_load_takes_over_a_group_and_ends_when_the_load_has() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["near", "first", "second"].map(|name| folder.path().join(name));
    let near = bind(&paths[0]).await;
    let groups = near.peering.groups.clone();
    tokio::spawn(near.serve());
    let mut clients = Vec::new();
    for far in &paths[1..] {
        tokio::spawn(bind(far).await.serve());
        clients.push(connect(&paths[0], far).await);
    }
    assert_eq!(Multiplexer::stats_of(&paths[0]).await.unwrap().endpoints, 1);
    groups.on_load(0, 90, 2);
    assert_eq!(groups.threads(), 2);
    while groups.threads() > 1 {
        join_all(clients.iter().map(assert_echoes)).await;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    join_all(clients.iter().map(assert_echoes)).await;
}

/// Opens a session between two bare segments. Each call of the result takes the chunks that have
/// crossed it, sends as many more, and returns how many have crossed in all.
async fn stream_of_chunks(path: &Path) -> impl FnMut() -> usize + use<> {
    let begin = async |response: Response| {
        let offer = response.session.unwrap();
        let (socket, mut segment, ring) = attach(path, offer.group).await;
        segment.send(Descriptor { key: offer.claim, ..Descriptor::new(Kind::Begin, 0) });
        ring();
        (socket, segment, ring)
    };
    let (mut expecting, Response { ticket, port, .. }) = ask(path, Ask::Expect(())).await.unwrap();
    let open = Open { address: format!("127.0.0.1:{port}"), ticket, could_use_shm: false };
    let (_opening, response) = ask(path, Ask::Open(open)).await.unwrap();
    let mut near = begin(response).await;
    let mut far = begin(handshake::read(&mut expecting).await.unwrap()).await;
    while !near.1.has_descriptor() {
        tokio::task::yield_now().await;
    }
    assert_eq!(
        [&mut near.1, &mut far.1].map(|it| it.receive().unwrap().unwrap().kind),
        [Kind::Connected; 2]
    );
    let (mut ends, mut sent, mut crossed) = ([near, far], 0, 0);
    move || {
        let [(_, sender, ring_sender), (_, receiver, ring_receiver)] = &mut ends;
        while let Some(chunk) = receiver.receive().unwrap() {
            assert_eq!((chunk.kind, chunk.len as usize), (Kind::Chunk, CHUNK_BYTES));
            receiver.give_back(Area::ChunksIn, chunk.slot as u8);
            crossed += 1;
        }
        receiver.flush().then(ring_receiver);
        sender.collect_slots(Area::ChunksOut);
        while sent - crossed < Area::ChunksIn.slots().into()
            && let Some(slot) = sender.take_slot(Area::ChunksOut)
        {
            let (slot, len) = (slot.into(), CHUNK_BYTES as u32);
            sender.send(Descriptor { slot, len, ..Descriptor::new(Kind::Chunk, 0) });
            sent += 1;
        }
        sender.flush().then(ring_sender);
        crossed
    }
}

/// The multiplexer has both ends of the trunk, which go to different groups. The segments touch no
/// payload, so it is the bottleneck however busy the machine is.
#[tokio::test]
async fn traffic_in_two_groups_starts_a_second_thread_and_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mux");
    let multiplexer = bind(&path).await;
    let groups = multiplexer.peering.groups.clone();
    tokio::spawn(multiplexer.serve());
    let mut streams = join_all((0..16).map(|_| stream_of_chunks(&path))).await;
    let mut pump = async || {
        tokio::time::sleep(Duration::from_millis(1)).await;
        streams.iter_mut().map(|stream| stream()).min().unwrap()
    };
    let flood = async {
        while groups.threads() < 2 {
            pump().await;
        }
        let on_one_thread = pump().await;
        while pump().await < on_one_thread + 64 {}
    };
    tokio::time::timeout(Duration::from_secs(60), flood).await.expect("the test hung");
}

#[tokio::test]
async fn a_client_that_calls_the_multiplexers_own_port_is_told_so() {
    let folder = tempfile::tempdir().unwrap();
    let multiplexer = bind(&folder.path().join("mux")).await;
    let channel = Channel::builder(multiplexer.local_addr());
    tokio::spawn(multiplexer.serve());
    let error = channel.connect().await.unwrap_err().to_string();
    assert!(error.contains("this is a multiplexer's port"), "{error}");
}
