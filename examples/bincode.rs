//! A service over plain serde types, with no `.proto` file. `build.rs` declares its methods with
//! `weir_build::SerdeService`.

use std::collections::BTreeMap;
use std::error::Error;

use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use tonic::{Request, Response, Status};
use weir_rpc::{Channel, Server};

use self::shop::stock_native::{self, StockClient};
use self::shop::stock_server::Stock;
use self::shop::{Article, Unit};

#[allow(unreachable_pub)]
mod shop {
    use serde::{Deserialize, Serialize};

    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct Article {
        pub name: String,
        pub quantity: u32,
        pub unit: Unit,
    }

    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub enum Unit {
        Pieces,
        Metres,
    }

    tonic::include_proto!("shop.Stock");
}

#[derive(Default)]
struct Warehouse(Mutex<BTreeMap<String, Article>>);

#[tonic::async_trait]
impl Stock for Warehouse {
    type ListStream = BoxStream<'static, Result<Article, Status>>;

    /// Returns the quantity that is now in stock.
    async fn add(&self, request: Request<Article>) -> Result<Response<u32>, Status> {
        let Article { name, quantity, unit } = request.into_inner();
        let mut articles = self.0.lock();
        let held = articles.entry(name.clone()).or_insert(Article { name, quantity: 0, unit });
        if held.unit != unit {
            return Err(Status::invalid_argument(format!("it is counted in {:?}", held.unit)));
        }
        let total = held.quantity.checked_add(quantity);
        held.quantity = total.ok_or_else(|| Status::out_of_range("the shelf is full"))?;
        Ok(Response::new(held.quantity))
    }

    async fn find(&self, request: Request<String>) -> Result<Response<Option<Article>>, Status> {
        Ok(Response::new(self.0.lock().get(request.get_ref()).cloned()))
    }

    async fn list(&self, _: Request<()>) -> Result<Response<Self::ListStream>, Status> {
        let articles: Vec<_> = self.0.lock().values().cloned().collect();
        Ok(Response::new(stream::iter(articles).map(Ok).boxed()))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let stock = stock_native::service(Warehouse::default());
    let server = Server::builder().add_native_service(stock).bind("127.0.0.1:0").await?;
    let address = server.local_addr();
    tokio::spawn(server.serve());

    let client = StockClient::new(Channel::builder(address).connect().await?);
    for (name, quantity, unit) in
        [("cable", 30, Unit::Metres), ("switch", 2, Unit::Pieces), ("cable", 20, Unit::Metres)]
    {
        let total = client.add(Article { name: name.into(), quantity, unit }).await?.into_inner();
        println!("added {quantity} to {name}, which makes {total}");
    }
    println!("router: {:?}", client.find("router".to_owned()).await?.into_inner());

    let mut articles = client.list(()).await?.into_inner();
    while let Some(article) = articles.message().await? {
        println!("{article:?}");
    }
    Ok(())
}
