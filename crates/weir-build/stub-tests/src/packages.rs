//! Nested packages by `include_file`, imports, well-known types and several services in a file.

// tonic matches on the path even in a service that has no methods.
#![allow(clippy::match_single_binding)]

use prost::Name;
use prost_types::Timestamp;
use tonic::{Request, Response, Status};
use weir_rpc::Server;

use self::acme::bank::v1::{
    closed_native, closed_server, http_clock_client, http_clock_native, http_clock_server,
    teller_client, teller_native, teller_server,
};
use self::acme::money::Amount;
use crate::serve;

tonic::include_proto!("bank");

struct Bank;

#[tonic::async_trait]
impl teller_server::Teller for Bank {
    async fn balance(&self, _: Request<()>) -> Result<Response<Amount>, Status> {
        Ok(Response::new(Amount { cents: 7 }))
    }
}

#[tonic::async_trait]
impl http_clock_server::HttpClock for Bank {
    async fn parse(&self, request: Request<String>) -> Result<Response<Timestamp>, Status> {
        Ok(Response::new(request.get_ref().parse().unwrap()))
    }
}

impl closed_server::Closed for Bank {}

#[tokio::test]
async fn each_service_answers_under_its_full_name() {
    let server = Server::builder()
        .add_native_service(teller_native::service(Bank))
        .add_native_service(http_clock_native::service(Bank))
        .add_native_service(closed_native::service(Bank));
    let channel = serve(server).await;
    let time = || "1970-01-01T00:01:00Z".to_owned();

    let native = teller_native::TellerClient::new(channel.clone()).balance(()).await;
    let tonic = teller_client::TellerClient::new(channel.clone()).balance(()).await;
    assert_eq!([native, tonic].map(|reply| reply.unwrap().get_ref().cents), [7, 7]);
    let native = http_clock_native::HttpClockClient::new(channel.clone()).parse(time()).await;
    let tonic = http_clock_client::HttpClockClient::new(channel).parse(time()).await;
    assert_eq!([native, tonic].map(|reply| reply.unwrap().get_ref().seconds), [60, 60]);
    assert_eq!(http_clock_native::service(Bank).name(), "acme.bank.v1.HTTPClock");
}

#[test]
fn prost_options_are_kept() {
    assert_eq!(Amount::full_name(), "acme.money.Amount");
}
