use super::Fabric::{InfiniBand, RoceV1, RoceV2};
use super::*;
use crate::link::verbs::sys::GidEntry;

fn port(gids: &[(u8, Fabric, &str)]) -> PortInfo {
    let entry = |&(index, fabric, gid): &(u8, Fabric, &str)| GidEntry {
        index,
        gid: gid.parse().unwrap(),
        fabric,
    };
    PortInfo {
        number: 1,
        active: true,
        lid: 0,
        needs_global_route: false,
        mtu: 4096,
        rate: Rate::from_gbps(100.0),
        members: 1,
        partition_keys: vec![0xffff],
        gids: gids.iter().map(entry).collect(),
    }
}

fn device(name: &str, port: PortInfo) -> DeviceInfo {
    DeviceInfo { name: name.into(), node: None, has_shared_queues: true, ports: Ok(vec![port]) }
}

/// A table as mlx5 fills it, with a hole where an address was removed.
fn crowded() -> [DeviceInfo; 1] {
    let gids = [
        (0, RoceV1, "fe80::1"),
        (1, RoceV2, "fe80::1"),
        (2, RoceV2, "::"),
        (4, RoceV1, "::ffff:192.0.2.1"),
        (5, RoceV2, "::ffff:192.0.2.1"),
        (7, RoceV2, "::ffff:198.51.100.1"),
        (9, RoceV2, "2001:db8::1"),
    ];
    [device("mlx5_0", port(&gids))]
}

fn at(ip: &str) -> Locality {
    Locality { ip: ip.parse().unwrap(), node: Some(0) }
}

fn route(devices: &[DeviceInfo], local_ip: &str) -> Route {
    choose(devices, &VerbsOptions::default(), at(local_ip), None).unwrap().0
}

fn with(devices: &[DeviceInfo], set: fn(&mut VerbsOptions)) -> Result<Route, String> {
    let mut options = VerbsOptions::default();
    set(&mut options);
    let chosen = choose(devices, &options, at("192.0.2.1"), None);
    chosen.map(|(route, _)| route).map_err(|error| error.to_string())
}

#[test]
fn the_roce_v2_gid_of_the_sockets_address_wins() {
    for (local_ip, index) in
        [("192.0.2.1", 5), ("198.51.100.1", 7), ("::ffff:198.51.100.1", 7), ("2001:db8::1", 9)]
    {
        assert_eq!(route(&crowded(), local_ip).gid_index, index, "{local_ip}");
    }
}

#[test]
fn an_unmatched_address_takes_the_nearest_routable_roce_v2_gid() {
    for (local_ip, index) in [("127.0.0.1", 5), ("198.51.100.77", 7), ("::1", 9)] {
        assert_eq!(route(&crowded(), local_ip).gid_index, index, "{local_ip}");
    }
}

#[test]
fn ipv6_then_link_local_then_roce_v1_are_the_last_resorts() {
    let gids = [(0, RoceV1, "::ffff:192.0.2.1"), (1, RoceV2, "fe80::1"), (2, RoceV2, "fd00::1")];
    for best in 0..gids.len() {
        let devices = [device("a", port(&gids[..=best]))];
        assert_eq!(usize::from(route(&devices, "192.0.2.1").gid_index), best);
    }
}

#[test]
fn overrides_are_obeyed() {
    assert_eq!(with(&crowded(), |it| it.gid_index = Some(0)).unwrap().address.fabric, RoceV1);
    assert_eq!(with(&crowded(), |it| it.mtu = Some(1024)).unwrap().address.mtu, 1024);

    let [first] = crowded();
    let second_port = PortInfo { number: 2, ..port(&[(0, RoceV1, "fe80::2")]) };
    let devices = [first, device("other", second_port)];
    assert_eq!(with(&devices, |it| it.device = Some("other".into())).unwrap().device, "other");
    assert_eq!(with(&devices, |it| it.port = Some(2)).unwrap().port, 2);
}

#[test]
fn an_override_that_cannot_be_obeyed_is_an_error() {
    let error = |set| with(&crowded(), set).unwrap_err();
    assert!(error(|it| it.device = Some("rxe0".into())).contains("named rxe0, only mlx5_0"));
    assert!(error(|it| it.port = Some(2)).contains("no port 2"));
    assert!(error(|it| it.gid_index = Some(2)).contains("no entry at index 2"));
    assert!(error(|it| it.mtu = Some(1500)).contains("MTU of 1500"));

    let narrow = [device("a", PortInfo { mtu: 1024, ..port(&[(0, RoceV2, "fd00::1")]) })];
    assert!(with(&narrow, |it| it.mtu = Some(2048)).unwrap_err().contains("port's 1024"));
}

#[test]
fn an_empty_gid_table_is_named_before_lesser_causes() {
    let devices = [
        DeviceInfo { ports: Err("it is iWARP".into()), ..device("siw0", port(&[])) },
        device("spare", PortInfo { active: false, ..port(&[(0, RoceV2, "::ffff:192.0.2.1")]) }),
        device("rxe0", port(&[(0, RoceV2, "::")])),
    ];
    let causes = ["no RDMA device", "iWARP", "spare is down", "GID table of rxe0 port 1 is empty"];
    for (count, cause) in causes.into_iter().enumerate() {
        let error = with(&devices[..count], |_| ()).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn infiniband_is_addressed_by_lid() {
    let fabric = PortInfo { lid: 12, ..port(&[(0, InfiniBand, "fe80::2:c903:0:1")]) };
    let address = route(&[device("roce0", fabric.clone())], "192.0.2.1").address;
    assert_eq!(address.to_string(), "LID 12 (InfiniBand, P_Key 0xffff, MTU 4096)");
    assert!(!address.global);

    let virtual_function = PortInfo { needs_global_route: true, ..fabric };
    assert!(route(&[device("roce0", virtual_function)], "192.0.2.1").address.global);
}

#[test]
fn each_socket_gets_the_device_that_has_its_address() {
    let devices = [
        device("eth", PortInfo { lid: 3, ..port(&[(0, InfiniBand, "fe80::3")]) }),
        device("ib0", port(&[(0, RoceV2, "::ffff:192.0.2.1")])),
        device("z", port(&[(0, RoceV2, "::ffff:198.51.100.1")])),
    ];
    for (local_ip, name) in [("192.0.2.1", "ib0"), ("198.51.100.1", "z"), ("203.0.113.1", "eth")] {
        assert_eq!(route(&devices, local_ip).device, name);
    }
}

/// A device for each address, named after it.
fn host(addresses: &[&str]) -> Vec<DeviceInfo> {
    let roce = |ip: &&str| device(ip, port(&[(0, RoceV2, &format!("::ffff:{ip}"))]));
    addresses.iter().map(roce).collect()
}

/// The devices at the two ends of each path, for a handshake between these addresses.
fn paths(client: &[DeviceInfo], server: &[DeviceInfo], ips: [&str; 2]) -> Vec<[String; 2]> {
    let options = VerbsOptions::default();
    let own = Route::propose(client, &options, at(ips[0])).unwrap();
    let ports: Vec<_> = own.iter().map(|route| route.address).collect();
    let answers = Route::answer(server, &options, at(ips[1]), &ports).unwrap();
    let ends = |it: usize| [own[it].device.clone(), answers[it].clone().unwrap().device];
    plan_paths(&answers, &ports).into_iter().map(ends).collect()
}

#[test]
fn each_further_port_is_paired_with_the_peers_on_its_own_network() {
    let (client, server) = (host(&["10.1.0.1", "10.2.0.1"]), host(&["10.2.0.2", "10.1.0.2"]));
    let expected = [["10.1.0.1", "10.1.0.2"], ["10.2.0.1", "10.2.0.2"]];
    assert_eq!(paths(&client, &server, ["10.1.0.1", "10.1.0.2"]), expected);
    // The handshake may take a network that has no RDMA.
    assert_eq!(paths(&client, &server, ["172.16.0.1", "172.16.0.2"]), expected);

    let elsewhere = host(&["10.1.0.2", "10.3.0.2"]);
    assert_eq!(paths(&client, &elsewhere, ["10.1.0.1", "10.1.0.2"]), expected[..1]);
}

#[test]
fn a_slower_port_or_one_without_shared_queues_takes_no_part_in_a_stripe() {
    let changes: [fn(&mut DeviceInfo); 3] = [
        |it| it.ports.as_mut().unwrap()[0].rate = Rate::from_gbps(25.0),
        |it| it.ports.as_mut().unwrap()[0].active = false,
        |it| it.has_shared_queues = false,
    ];
    for (change, end) in changes.into_iter().flat_map(|change| [(change, 0), (change, 1)]) {
        let mut hosts = [host(&["10.1.0.1", "10.2.0.1"]), host(&["10.1.0.2", "10.2.0.2"])];
        change(&mut hosts[end][1]);
        assert_eq!(paths(&hosts[0], &hosts[1], ["10.1.0.1", "10.1.0.2"]).len(), 1);
    }
}

#[test]
fn a_bond_gets_several_paths() {
    let (mut client, server) = (host(&["10.1.0.1"]), host(&["10.1.0.2"]));
    client[0].ports.as_mut().unwrap()[0].members = 2;
    assert!(route(&client, "10.1.0.1").wants_several_paths());
    assert_eq!(paths(&client, &server, ["10.1.0.1", "10.1.0.2"]), [["10.1.0.1", "10.1.0.2"]; 4]);
}

#[test]
fn among_equal_ports_that_of_the_threads_numa_node_is_taken() {
    let on_node = |node: u32| DeviceInfo {
        node: Some(node),
        ..device(&format!("node{node}"), PortInfo { lid: 1, ..port(&[(0, InfiniBand, "fe80::1")]) })
    };
    assert_eq!(route(&[on_node(1), on_node(0)], "192.0.2.1").device, "node0");
}

#[test]
fn a_full_membership_is_preferred_and_a_server_follows_its_client() {
    let member = |keys: &[u16]| {
        let port = port(&[(0, InfiniBand, "fe80::1")]);
        [device("a", PortInfo { lid: 1, partition_keys: keys.into(), ..port })]
    };
    let client = route(&member(&[0x7fff, 0, 0x8002]), "192.0.2.1");
    assert_eq!((client.partition_index, client.address.partition_key), (2, 0x8002));

    let (server, options) = (member(&[0xffff, 0x0002]), VerbsOptions::default());
    let answers = Route::answer(&server, &options, at("192.0.2.2"), &[client.address]).unwrap();
    assert_eq!(answers[0].as_ref().unwrap().partition_index, 1);

    assert_eq!(with(&server, |it| it.partition_key = Some(0x8002)).unwrap().partition_index, 1);
    assert!(
        with(&server, |it| it.partition_key = Some(3)).unwrap_err().contains("partition 0x0003")
    );
}
