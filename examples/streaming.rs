//! All four call shapes, through tonic's stubs and through the native ones.
//!
//! One implementation of the service serves both ways, and either client can call either server.

use std::error::Error;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};
use weir_rpc::{Channel, Server};

use self::proto::calculator_server::{Calculator, CalculatorServer};
use self::proto::{Number, calculator_client, calculator_native};

#[allow(unreachable_pub)]
mod proto {
    tonic::include_proto!("numbers");
}

type Numbers = BoxStream<'static, Result<Number, Status>>;

struct MyCalculator;

#[tonic::async_trait]
impl Calculator for MyCalculator {
    type CountToStream = Numbers;
    type RunningSumStream = Numbers;

    async fn square(&self, request: Request<Number>) -> Result<Response<Number>, Status> {
        let value = request.into_inner().value.checked_pow(2).ok_or_else(overflow)?;
        Ok(Response::new(Number { value }))
    }

    async fn count_to(&self, request: Request<Number>) -> Result<Response<Numbers>, Status> {
        // The stream is polled only as fast as the client reads it.
        Ok(Response::new(one_to(request.into_inner().value).map(Ok).boxed()))
    }

    async fn sum(&self, request: Request<Streaming<Number>>) -> Result<Response<Number>, Status> {
        let (mut numbers, mut total) = (request.into_inner(), Number::default());
        while let Some(number) = numbers.message().await? {
            total = add(total, number)?;
        }
        Ok(Response::new(total))
    }

    async fn running_sum(
        &self,
        request: Request<Streaming<Number>>,
    ) -> Result<Response<Numbers>, Status> {
        let mut total = Number::default();
        let totals = request.into_inner().map(move |number| {
            total = add(total, number?)?;
            Ok(total)
        });
        Ok(Response::new(totals.boxed()))
    }
}

fn add(a: Number, b: Number) -> Result<Number, Status> {
    Ok(Number { value: a.value.checked_add(b.value).ok_or_else(overflow)? })
}

fn overflow() -> Status {
    Status::out_of_range("the result does not fit in 64 bits")
}

fn one_to(last: u64) -> impl Stream<Item = Number> {
    stream::iter(1..=last).map(|value| Number { value })
}

async fn values(numbers: impl Stream<Item = Result<Number, Status>>) -> Result<Vec<u64>, Status> {
    numbers.map_ok(|number| number.value).try_collect().await
}

async fn call_with_tonic_stubs(channel: Channel) -> Result<(), Status> {
    let mut client = calculator_client::CalculatorClient::new(channel);
    let square = client.square(Number { value: 12 }).await?.into_inner().value;
    let count = values(client.count_to(Number { value: 4 }).await?.into_inner()).await?;
    let sum = client.sum(one_to(100)).await?.into_inner().value;
    let totals = values(client.running_sum(one_to(4)).await?.into_inner()).await?;
    println!("  tonic client:  square {square}, count {count:?}, sum {sum}, totals {totals:?}");
    Ok(())
}

/// The same calls. A native client's methods take `&self`.
async fn call_with_native_stubs(channel: Channel) -> Result<(), Status> {
    let client = calculator_native::CalculatorClient::new(channel);
    let square = client.square(Number { value: 12 }).await?.into_inner().value;
    let count = values(client.count_to(Number { value: 4 }).await?.into_inner()).await?;
    let sum = client.sum(one_to(100)).await?.into_inner().value;
    let totals = values(client.running_sum(one_to(4)).await?.into_inner()).await?;
    println!("  native client: square {square}, count {count:?}, sum {sum}, totals {totals:?}");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let tonic = Server::builder().add_service(CalculatorServer::new(MyCalculator));
    let native = Server::builder().add_native_service(calculator_native::service(MyCalculator));
    for (name, builder) in [("tonic", tonic), ("native", native)] {
        let server = builder.bind("127.0.0.1:0").await?;
        let address = server.local_addr();
        tokio::spawn(server.serve());

        let channel = Channel::builder(address).connect().await?;
        println!("{name} server");
        call_with_tonic_stubs(channel.clone()).await?;
        call_with_native_stubs(channel).await?;
    }
    Ok(())
}
