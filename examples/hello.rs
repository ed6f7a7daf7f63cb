//! An ordinary tonic service and client. Only the lines that build the server and the channel are
//! Weir's.
//!
//! ```text
//! cargo run --example hello                   # both ends, in one process
//! cargo run --example hello -- serve [ADDR]
//! cargo run --example hello -- call [ADDR]
//! ```

use std::error::Error;

use tonic::{Request, Response, Status};
use weir_rpc::{Channel, Server};

use self::proto::greeter_client::GreeterClient;
use self::proto::greeter_server::{Greeter, GreeterServer};
use self::proto::{HelloReply, HelloRequest};

#[allow(unreachable_pub)]
mod proto {
    tonic::include_proto!("hello");
}

const DEFAULT_ADDRESS: &str = "127.0.0.1:50051";

struct MyGreeter;

#[tonic::async_trait]
impl Greeter for MyGreeter {
    async fn say_hello(
        &self,
        request: Request<HelloRequest>,
    ) -> Result<Response<HelloReply>, Status> {
        let message = format!("Hello, {}!", request.into_inner().name);
        Ok(Response::new(HelloReply { message }))
    }
}

async fn listen(address: &str) -> Result<Server, weir_rpc::Error> {
    let server = Server::builder().add_service(GreeterServer::new(MyGreeter)).bind(address).await?;
    println!("listening on {}", server.local_addr());
    Ok(server)
}

async fn call(address: &str) -> Result<(), Box<dyn Error>> {
    let channel = Channel::builder(address).connect().await?;
    let mut client = GreeterClient::new(channel.clone());
    let reply = client.say_hello(HelloRequest { name: "Weir".into() }).await?;
    println!("{}", reply.into_inner().message);
    println!("link: {}", channel.link());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let address = arguments.get(1).map_or(DEFAULT_ADDRESS, String::as_str);
    match arguments.first().map(String::as_str) {
        None => {
            let server = listen("127.0.0.1:0").await?;
            let address = server.local_addr().to_string();
            tokio::spawn(server.serve());
            call(&address).await
        }
        Some("serve") if arguments.len() <= 2 => Ok(listen(address).await?.serve().await?),
        Some("call") if arguments.len() <= 2 => call(address).await,
        Some(_) => Err("usage: hello [serve [ADDR] | call [ADDR]]".into()),
    }
}
