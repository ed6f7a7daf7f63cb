//! Lists of revoked certificates, at servers and at clients.

use weir_rpc::{ClientTlsConfig, Identity, LinkKind, RevocationList, ServerTlsConfig};
use weir_tests::pki::{Authority, SERVER_NAME, ServerTls};

use super::renewal::until_reread;
use super::{call_anew, secure, start};
use crate::support::*;

once![
    a_client_is_refused_once_the_servers_list_has_it,
    a_channel_refuses_a_revoked_server,
    each_policy_holds_at_both_ends,
    a_second_list_from_one_authority_is_refused,
];

const FAR_OFF: i32 = 4000;

async fn a_client_is_refused_once_the_servers_list_has_it() {
    let authority = Authority::new("ours");
    let [alice, bob] = ["alice.test", "bob.test"].map(|name| authority.issue(name));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, authority.revoke(&[], FAR_OFF)).unwrap();
    let list = RevocationList::from_pem_file(&file);
    let address = start(authority.server().config().revocation_list(list)).await;
    let [of_alice, of_bob] =
        [&alice, &bob].map(|it| secure(address, authority.anonymous().identity(it.identity())));
    call_anew(&of_alice).await.unwrap();

    // A list that is then lost still counts.
    for list in [authority.revoke(&[&alice], FAR_OFF), String::new()] {
        std::fs::write(&file, list).unwrap();
        until_reread().await;
        let refusal = call_anew(&of_alice).await.unwrap_err();
        assert_mentions(refusal, &["this client's certificate is revoked"]);
        call_anew(&of_alice.clone().link(LinkKind::Grpc)).await.unwrap_err();
        call_anew(&of_bob).await.unwrap();
    }
}

async fn a_channel_refuses_a_revoked_server() {
    let authority = Authority::new("ours");
    let server = ServerTls { client_ca_root: None, ..authority.server() };
    let address = start(server.config()).await;
    // A channel with no list has a connection, which the other may not share.
    let _careless = secure(address, authority.anonymous()).connect().await.unwrap();
    let list = RevocationList::from_pem(authority.revoke(&[&server.credentials], FAR_OFF));
    let careful = secure(address, authority.anonymous().revocation_list(list));
    assert_mentions(careful.connect().await.unwrap_err(), &["the server's certificate is revoked"]);
}

async fn each_policy_holds_at_both_ends() {
    let root = Authority::new("root");
    let intermediate = root.delegate("intermediate");
    let leaf = intermediate.issue(SERVER_NAME);
    let identity = Identity::from_pem(leaf.cert + &intermediate.pem(), leaf.key);
    let server = root.server().config().identity(identity.clone());
    let client = root.anonymous().identity(identity);
    let only_the_leafs = intermediate.revoke(&[], FAR_OFF);
    let expired = root.revoke(&[], FAR_OFF) + &intermediate.revoke(&[], 1991);

    type Policy = (fn(ClientTlsConfig) -> ClientTlsConfig, fn(ServerTlsConfig) -> ServerTlsConfig);
    macro_rules! policy {
        ($($method:ident)?) => {
            (|it| it $(.$method())?, |it| it $(.$method())?)
        };
    }
    let cases: [(_, Policy, _); 5] = [
        (&only_the_leafs, policy!(), Some("has no revocation list here")),
        (&only_the_leafs, policy!(only_check_end_entity_revocation), None),
        (&only_the_leafs, policy!(allow_unknown_revocation_status), None),
        (&expired, policy!(), None),
        (&expired, policy!(enforce_revocation_expiration), Some("revocation list expired")),
    ];
    let lenient = start(server.clone()).await;
    for (lists, (at_client, at_server), refusal) in cases {
        let lists = RevocationList::from_pem(lists);
        let checking = at_client(client.clone().revocation_list(lists.clone()));
        match (call_anew(&secure(lenient, checking)).await, refusal) {
            (Err(error), Some(cause)) => assert_mentions(error, &[cause]),
            (outcome, _) => assert_eq!((outcome, refusal), (Ok(()), None)),
        }
        let checking = start(at_server(server.clone().revocation_list(lists))).await;
        let outcome = call_anew(&secure(checking, client.clone())).await;
        assert_eq!(outcome.is_err(), refusal.is_some(), "{outcome:?}");
    }
}

async fn a_second_list_from_one_authority_is_refused() {
    let authority = Authority::new("ours");
    let [old, new] =
        [&[][..], &[&authority.issue("alice.test")]].map(|it| authority.revoke(it, FAR_OFF));
    for texts in [vec![old.clone() + &new], vec![old, new]] {
        let lists = texts.into_iter().map(RevocationList::from_pem);
        let config = lists.fold(authority.server().config(), ServerTlsConfig::revocation_list);
        let refusal = weir_rpc::Server::builder().tls_config(config).map(drop).unwrap_err();
        assert_mentions(refusal, &["two revocation lists are from one authority"]);
    }
}
