//! Metadata and statuses.

use bytes::Bytes;
use futures::stream;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Code, Request, Response, Status};
use weir_rpc::codec::Prost;
use weir_rpc::{LinkKind, Server, native, was_never_sent};
use weir_tests::payload;
use weir_tests::pb::{Order, Reply, puppet_server};

use crate::support::*;

on_every_link![
    repeated_and_binary_values_cross_in_every_shape,
    metadata_larger_than_a_packet_crosses_in_headers_and_trailers,
    request_metadata_over_the_limit_is_never_sent,
    reply_metadata_over_the_limit_fails_the_call,
    every_code_arrives_with_its_details_and_metadata,
    a_status_over_the_limit_keeps_its_code,
];

fn values<'a>(metadata: &'a MetadataMap, key: &str) -> Vec<&'a str> {
    metadata.get_all(key).iter().map(|value| value.to_str().unwrap()).collect()
}

async fn repeated_and_binary_values_cross_in_every_shape(link: LinkKind) {
    fn request<T>(message: T) -> Request<T> {
        let entries = [("echo-a", "1"), ("echo-b", "x y"), ("echo-a", ""), ("echo-a", "3")];
        let mut request = with_metadata(message, &entries);
        request.metadata_mut().insert_bin("echo-bin", MetadataValue::from_bytes(&payload(256)));
        request
    }
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        for metadata in [
            client.unary(request(echo(1))).await.unwrap().into_parts().0,
            client.download(request(echo(1))).await.unwrap().into_parts().0,
            client.upload(request(stream::empty())).await.unwrap().into_parts().0,
            client.exchange(request(stream::pending())).await.unwrap().into_parts().0,
        ] {
            assert_eq!(values(&metadata, "echo-a"), ["1", "", "3"]);
            assert_eq!(values(&metadata, "echo-b"), ["x y"]);
            assert_payload(&metadata.get_bin("echo-bin").unwrap().to_bytes().unwrap(), 256);
        }
    }
}

async fn metadata_larger_than_a_packet_crosses_in_headers_and_trailers(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let (head, tail) = ("h".repeat(30 * KIB), "t".repeat(30 * KIB));
    let entries = [("echo", &head[..]), ("trail", &tail[..])];
    for client in server.clients().await {
        let response = client.unary(with_metadata(echo(9), &entries)).await.unwrap();
        assert!(values(response.metadata(), "echo") == [&head]);

        let order = with_metadata(fetch(&[1, 20 * KIB]), &entries);
        let (headers, mut replies, _) = client.download(order).await.unwrap().into_parts();
        assert!(values(&headers, "echo") == [&head]);
        replies.assert_rest(&[1, 20 * KIB]).await;
        assert!(values(&replies.trailers().await.unwrap(), "trail") == [&tail]);

        let outcome = client.unary(with_metadata(fail(Code::Aborted, ""), &entries)).await;
        assert!(values(failure(outcome, Code::Aborted).metadata(), "trail") == [&tail]);
    }
}

async fn request_metadata_over_the_limit_is_never_sent(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let request = with_metadata(echo(1), &[("big", &"x".repeat(64 * KIB))]);
        let status = failure(client.unary(request).await, Code::ResourceExhausted);
        assert_mentions(status.message(), &["metadata", "65536"]);
        assert!(was_never_sent(&status));
        client.assert_echoes(8).await;
    }
}

async fn reply_metadata_over_the_limit_fails_the_call(link: LinkKind) {
    let handler = async |_: Request<Order>| {
        let mut response = Response::new(Reply::default());
        response.metadata_mut().insert("big", "x".repeat(64 * KIB).parse().unwrap());
        Ok::<_, Status>(response)
    };
    let service =
        native::Service::new(puppet_server::SERVICE_NAME).unary::<Prost, _, _, _>("Unary", handler);
    let server = Server::builder().add_native_service(service).bind(ANY_PORT).await;
    for client in Client::all(&serve_here(link, server).await) {
        let status = failure(client.unary(echo(1)).await, Code::ResourceExhausted);
        assert_mentions(status.message(), &["metadata", "65536"]);
        assert!(!was_never_sent(&status));
    }
}

fn fail_with_details(code: Code, details: Bytes) -> Order {
    let mut order = fail(code, "100% wrong");
    order.failure.as_mut().unwrap().details = details;
    order
}

async fn every_code_arrives_with_its_details_and_metadata(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        for code in (1..=16).map(Code::from) {
            let request = || with_metadata(fail_with_details(code, payload(99)), &[("trail", "t")]);
            let unary = client.unary(request()).await.map(drop);
            let mut replies = client.download(request()).await.unwrap().into_inner();
            for outcome in [unary, replies.trailers().await.map(drop)] {
                let status = failure(outcome, code);
                assert_eq!(status.message(), "100% wrong");
                assert_payload(status.details(), 99);
                assert_eq!(values(status.metadata(), "trail"), ["t"]);
            }
        }
    }
}

async fn a_status_over_the_limit_keeps_its_code(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let order = fail_with_details(Code::NotFound, payload(64 * KIB));
        let unary = client.unary(order.clone()).await.map(drop);
        let mut replies = client.download(order).await.unwrap().into_inner();
        for outcome in [unary, replies.trailers().await.map(drop)] {
            assert_mentions(failure(outcome, Code::NotFound).message(), &["100% wrong", "65536"]);
        }
    }
}
