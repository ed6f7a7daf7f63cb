//! Certificates, keys and authorities that change while servers and channels run.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::sync::watch;
use weir_rpc::{Certificate, ChannelBuilder, ClientTlsConfig, Identity, LinkKind, ServerTlsConfig};
use weir_tests::Path;
use weir_tests::pki::{Authority, Credentials, SERVER_NAME};

use super::{call_anew, secure, start};
use crate::support::*;

once![
    both_ends_move_to_another_authority_without_failing_a_call,
    bad_files_keep_the_last_good_pair_and_hold_up_nothing_else,
    callbacks_renew_both_ends,
    a_callback_that_hangs_keeps_no_connection_from_opening,
];

/// Waits until the next connection is sure to read the sources again.
pub(super) async fn until_reread() {
    tokio::time::sleep(Duration::from_millis(100)).await;
}

/// A secret as Kubernetes mounts it: each file is a link through `..data`, which is swapped whole.
struct Secret(TempDir);

impl Secret {
    fn new(credentials: &Credentials, authorities: &[&Authority]) -> Self {
        let secret = Self(TempDir::new().unwrap());
        for name in ["tls.crt", "tls.key", "ca.crt"] {
            std::os::unix::fs::symlink(format!("..data/{name}"), secret.path(name)).unwrap();
        }
        secret.swap(credentials, authorities);
        secret
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn swap(&self, credentials: &Credentials, authorities: &[&Authority]) {
        let folder = TempDir::new_in(&self.0).unwrap().keep();
        let bundle: String = authorities.iter().map(|it| it.pem()).collect();
        fs::write(folder.join("tls.crt"), &credentials.cert).unwrap();
        fs::write(folder.join("tls.key"), &credentials.key).unwrap();
        fs::write(folder.join("ca.crt"), bundle).unwrap();
        let old = fs::read_link(self.path("..data"));
        std::os::unix::fs::symlink(folder, self.path("..data_tmp")).unwrap();
        fs::rename(self.path("..data_tmp"), self.path("..data")).unwrap();
        old.into_iter().for_each(|old| fs::remove_dir_all(old).unwrap());
    }

    fn identity(&self) -> Identity {
        Identity::from_pem_files(self.path("tls.crt"), self.path("tls.key"))
    }

    fn authorities(&self) -> Certificate {
        Certificate::from_pem_file(self.path("ca.crt"))
    }

    fn server(&self) -> ServerTlsConfig {
        ServerTlsConfig::new().identity(self.identity()).client_ca_root(self.authorities())
    }
}

fn client(identity: Identity, authorities: Certificate) -> ClientTlsConfig {
    ClientTlsConfig::new().identity(identity).ca_certificate(authorities).domain_name(SERVER_NAME)
}

async fn both_ends_move_to_another_authority_without_failing_a_call() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let ends =
        [SERVER_NAME, "alice.test"].map(|name| (name, Secret::new(&old.issue(name), &[&old])));
    let [(_, at_server), (_, at_client)] = &ends;
    let address = start(at_server.server()).await;
    let renewing = secure(address, client(at_client.identity(), at_client.authorities()));
    let builders =
        [LinkKind::Shm, LinkKind::Tcp, LinkKind::Grpc].map(|it| renewing.clone().link(it));
    let open = Client::new(Path::Native, renewing.connect().await.unwrap());
    let traffic = async {
        for builder in builders.iter().cycle() {
            call_anew(builder).await.unwrap();
            open.assert_echoes(8).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let rotation = async {
        for (issuer, trusted) in [(&old, &[&old, &new][..]), (&new, &[&old, &new]), (&new, &[&new])]
        {
            ends.iter().for_each(|(name, secret)| secret.swap(&issuer.issue(name), trusted));
            until_reread().await;
            call_anew(&renewing).await.unwrap();
        }
    };
    tokio::select! {
        () = traffic => unreachable!(),
        () = rotation => {}
    }

    open.assert_echoes(8).await;
    call_anew(&secure(address, new.client("bob.test"))).await.unwrap();
    let of_old = new.anonymous().identity(old.issue("bob.test").identity());
    let refusal = call_anew(&secure(address, of_old)).await.unwrap_err();
    assert_mentions(refusal, &["this client's certificate is not signed"]);
}

async fn bad_files_keep_the_last_good_pair_and_hold_up_nothing_else() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let secret = Secret::new(&old.issue(SERVER_NAME), &[&old]);
    let address = start(secret.server()).await;
    let write = |name, text: &str| fs::write(secret.path(name), text).unwrap();
    let call = async |builder: &ChannelBuilder| {
        until_reread().await;
        call_anew(builder).await.unwrap();
    };

    let (next, of_old) = (new.issue(SERVER_NAME), secure(address, old.client("alice.test")));
    for cert in ["", &next.cert[..200], &next.cert] {
        write("tls.crt", cert);
        call(&of_old).await;
    }
    // An empty bundle must not be taken to mean that clients need no certificate.
    write("ca.crt", "");
    fs::remove_file(secret.path("..data/tls.key")).unwrap();
    call(&of_old).await;
    let refusal = call_anew(&secure(address, old.anonymous())).await.unwrap_err();
    assert_mentions(refusal, &["requires a client certificate"]);

    write("ca.crt", &new.pem());
    call(&secure(address, old.anonymous().identity(new.issue("alice.test").identity()))).await;
    write("tls.key", &next.key);
    call(&secure(address, new.client("alice.test"))).await;
}

async fn callbacks_renew_both_ends() {
    let issue = |name| {
        let authority = Authority::new(name);
        let credentials = authority.issue(SERVER_NAME);
        (authority, credentials)
    };
    let (issued, current) = watch::channel(issue("old"));
    let [for_identity, for_authority] = [current.clone(), current.clone()];
    let identity = Identity::from_pem_fn(move || {
        let Credentials { cert, key, .. } = for_identity.borrow().1.clone();
        Ok((cert, key))
    });
    let authority = Certificate::from_pem_fn(move || Ok(for_authority.borrow().0.pem()));
    let server =
        ServerTlsConfig::new().identity(identity.clone()).client_ca_root(authority.clone());
    let address = start(server).await;
    let (renewing, stale) = (client(identity, authority), current.borrow().0.client("a.test"));
    let renewing = secure(address, renewing);
    call_anew(&renewing).await.unwrap();

    issued.send_replace(issue("new"));
    until_reread().await;
    call_anew(&renewing).await.unwrap();
    let refusal = call_anew(&secure(address, stale)).await.unwrap_err();
    assert_mentions(refusal, &["the server's certificate is not signed"]);
}

async fn a_callback_that_hangs_keeps_no_connection_from_opening() {
    let authority = Authority::new("ours");
    let Credentials { cert, key, .. } = authority.issue(SERVER_NAME);
    // Only the first call is answered, until the test ends.
    let (answers, awaited) = mpsc::channel();
    answers.send((cert, key)).unwrap();
    let awaited = std::sync::Mutex::new(awaited);
    let identity = Identity::from_pem_fn(move || Ok(awaited.lock().unwrap().recv()?));
    let builder =
        secure(start(ServerTlsConfig::new().identity(identity)).await, authority.anonymous());
    for _ in 0..3 {
        until_reread().await;
        call_anew(&builder).await.unwrap();
    }
}
