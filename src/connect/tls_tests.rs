//! Packets that reach a live link without their sender's seal. Only `tcp` can be given a proxy.

use bytes::Bytes;
use tokio::sync::mpsc;

use crate::units::{ConnectionId, Lane};
use crate::worker::{Transport, find_transports};
use crate::{
    Certificate, Channel, ClientTlsConfig, Identity, LinkKind, LocalEndpoint, Method, Server,
    ServerTlsConfig, native,
};

/// Takes the next two packets as they were sealed, and gives what is to be sent.
type Forgery = fn([Vec<u8>; 2]) -> Vec<u8>;

const PACKET: [u8; 24] = [0; 24];
const FORGERIES: [Forgery; 4] = [
    |[mut altered, _]| {
        altered[9] ^= 1;
        altered
    },
    |[whole, _]| whole[..whole.len() - 1].into(),
    |[_, early]| early,
    |_| PACKET.into(),
];

async fn assert_forgeries_are_refused(link: LinkKind) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let identity = Identity::from_pem(made.cert.pem(), made.signing_key.serialize_pem());
    let trust = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(made.cert.pem()));
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let service = native::Service::new("test.Idle").raw("Wait", move |_| {
        arrived.send(()).unwrap();
        std::future::pending()
    });
    let server = Server::builder().tls_config(ServerTlsConfig::new().identity(identity)).unwrap();
    let server = server.add_native_service(service).bind("127.0.0.1:0").await.unwrap();
    let endpoint = LocalEndpoint::builder().build().unwrap();
    let builder = Channel::builder(server.local_addr()).link(link).endpoint(endpoint.clone());
    let client = native::Client::new(builder.tls_config(trust).unwrap().connect_lazy());
    tokio::spawn(server.serve());

    let method = Method::new("/test.Idle/Wait");
    for (lane, forge) in Lane::BOTH.into_iter().flat_map(|lane| FORGERIES.map(|it| (lane, it))) {
        let interfere = async {
            arrivals.recv().await;
            let send_forged = |transport: &mut Transport| {
                let (id, seals) = (ConnectionId::new(0), transport.seals());
                let sealed = [(); 2].map(|()| seals.of(id).seal(lane, &PACKET));
                assert!(transport.link().can_send(id, lane));
                transport.link().send(id, lane, &forge(sealed), &[]);
                transport.link().flush(id);
                true
            };
            let worker = endpoint.inner().workers().get(0);
            assert_eq!(find_transports(worker, send_forged).len(), 1);
        };
        let (outcome, ()) = tokio::join!(client.raw(&method, Bytes::new()), interfere);
        let status = outcome.unwrap_err();
        let cause = format!("a packet on the {lane} lane failed authentication");
        assert!(status.message().contains(&cause), "{status:?}");
        while endpoint.stats().connections > 0 {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    }
}

#[tokio::test]
async fn forged_packets_close_a_connection_on_shm() {
    assert_forgeries_are_refused(LinkKind::Shm).await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn forged_packets_close_a_connection_on_device() {
    assert_forgeries_are_refused(LinkKind::Rdma).await;
}
