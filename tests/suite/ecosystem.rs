//! tonic's own services, mounted as they are.

use prost::Message;
use tonic::Code;
use tonic_health::ServingStatus;
use tonic_health::pb::health_check_response::ServingStatus as Reported;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use weir_rpc::{LinkKind, Server};
use weir_tests::pb::DESCRIPTORS;

use crate::support::*;

on_every_link![health_can_be_checked_and_watched, reflection_lists_and_describes_services];

async fn health_can_be_checked_and_watched(link: LinkKind) {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status("disk", ServingStatus::Serving).await;
    let server = Server::builder().add_service(health).bind(ANY_PORT).await;
    let mut client = HealthClient::new(serve_here(link, server).await);
    let about = |service: &str| HealthCheckRequest { service: service.into() };

    assert_eq!(client.check(about("disk")).await.unwrap().get_ref().status(), Reported::Serving);
    failure(client.check(about("tape")).await, Code::NotFound);

    let mut changes = client.watch(about("disk")).await.unwrap().into_inner();
    assert_eq!(changes.message().await.unwrap().unwrap().status(), Reported::Serving);
    reporter.set_service_status("disk", ServingStatus::NotServing).await;
    assert_eq!(changes.message().await.unwrap().unwrap().status(), Reported::NotServing);
}

/// The first field of a `FileDescriptorProto`.
#[derive(Message)]
struct File {
    #[prost(string, tag = "1")]
    name: String,
}

async fn reflection_lists_and_describes_services(link: LinkKind) {
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(DESCRIPTORS)
        .build_v1();
    let server = Server::builder().add_service(reflection.unwrap()).bind(ANY_PORT).await;
    let mut client = ServerReflectionClient::new(serve_here(link, server).await);
    let (sender, requests) = futures::channel::mpsc::unbounded();
    let mut answers = client.server_reflection_info(requests).await.unwrap().into_inner();
    let mut ask = async |request| {
        let message_request = Some(request);
        sender
            .unbounded_send(ServerReflectionRequest { message_request, host: "".into() })
            .unwrap();
        answers.message().await.unwrap().unwrap().message_response.unwrap()
    };

    let answer = ask(MessageRequest::ListServices(String::new())).await;
    let MessageResponse::ListServicesResponse(list) = answer else { panic!("{answer:?}") };
    assert!(list.service.iter().any(|service| service.name == "suite.Puppet"), "{list:?}");

    let answer = ask(MessageRequest::FileContainingSymbol("suite.Order".into())).await;
    let MessageResponse::FileDescriptorResponse(files) = answer else { panic!("{answer:?}") };
    assert_eq!(File::decode(&files.file_descriptor_proto[0][..]).unwrap().name, "suite.proto");
}
