//! The service, which follows each call's plan and checks what it is sent.

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::time::sleep;
use tonic::{Code, Request, Response, Status, Streaming};
use weir_tests::pb::puppet_server::Puppet;
use weir_tests::pb::{Order, Reply};

use crate::ledger::{Ledger, Plan, Quirk, Run, Stamp};

/// The metadata that names a call whose handler starts before any message has come.
pub(crate) const CALL_ID: &str = "call-id";
/// No part of Weir gives it.
pub(crate) const PLANNED_FAILURE: Code = Code::NotFound;

type Replies = BoxStream<'static, Result<Reply, Status>>;

#[derive(Clone)]
pub(crate) struct Witness(pub(crate) Ledger);

impl Run {
    fn check(&self, index: usize, order: &Order) {
        Stamp { call: self.plan.id, index, run: 0 }.check(&order.payload, &self.plan.request_sizes);
    }

    /// Returns whether there was another request.
    async fn read(&self, index: usize, orders: &mut Streaming<Order>) -> Result<bool, Status> {
        let planned = self.plan.request_sizes.len();
        if self.plan.quirk == Some(Quirk::RepliesEarly) && index >= planned / 2 {
            if index == planned / 2 {
                self.ledger.note("handlers that replied early", self.plan.id);
            }
            return Ok(index < planned);
        }
        let order = orders.message().await?;
        match &order {
            Some(order) => self.check(index, order),
            None => assert_eq!(index, planned, "half an upload looked whole"),
        }
        Ok(order.is_some())
    }

    async fn reply(&self, index: usize) -> Reply {
        if let Some(Quirk::Blocks(time)) = self.plan.quirk
            && index < 2
        {
            self.ledger.note("handlers that blocked", self.plan.id);
            std::thread::sleep(time);
        }
        if !self.plan.think.is_zero() {
            sleep(self.plan.think).await;
        }
        let stamp = Stamp { call: self.plan.id, index, run: self.number };
        Reply { payload: stamp.message(self.plan.reply_sizes[index]), ..Reply::default() }
    }

    async fn conclude(&self) -> Result<(), Status> {
        match self.plan.quirk {
            Some(Quirk::Panics) => {
                self.ledger.note("handlers that panicked", self.plan.id);
                // This bypasses the panic hook, which counts every other panic as a failure.
                std::panic::resume_unwind(Box::new("as planned"));
            }
            Some(Quirk::Hangs) => {
                self.ledger.note("handlers that hung", self.plan.id);
                std::future::pending().await
            }
            _ => {}
        }
        if self.plan.fails {
            Err(Status::new(PLANNED_FAILURE, self.plan.id.to_string()))
        } else {
            Ok(())
        }
    }

    async fn only_reply(&self) -> Result<Response<Reply>, Status> {
        let reply = self.reply(0).await;
        self.conclude().await.map(|()| respond(&self.plan, reply))
    }
}

fn respond<T>(plan: &Plan, reply: T) -> Response<T> {
    let mut response = Response::new(reply);
    plan.attach(response.extensions_mut());
    response
}

impl Witness {
    fn start(&self, request: &Request<Order>) -> Run {
        let order = request.get_ref();
        let run = self.0.run(Stamp::of(&order.payload).call);
        run.check(0, order);
        run.plan.check_attached(request.extensions());
        run
    }

    fn start_stream(&self, request: &Request<Streaming<Order>>) -> Run {
        let call = request.metadata().get(CALL_ID).unwrap().to_str().unwrap();
        let run = self.0.run(call.parse().unwrap());
        run.plan.check_attached(request.extensions());
        run
    }
}

#[tonic::async_trait]
impl Puppet for Witness {
    type DownloadStream = Replies;
    type ExchangeStream = Replies;

    async fn unary(&self, request: Request<Order>) -> Result<Response<Reply>, Status> {
        self.start(&request).only_reply().await
    }

    async fn download(&self, request: Request<Order>) -> Result<Response<Replies>, Status> {
        let run = self.start(&request);
        let plan = run.plan.clone();
        let replies = stream::try_unfold((run, 0), |(run, index)| async move {
            if index == run.plan.reply_sizes.len() {
                return run.conclude().await.map(|()| None);
            }
            Ok(Some((run.reply(index).await, (run, index + 1))))
        });
        Ok(respond(&plan, replies.boxed()))
    }

    async fn upload(&self, request: Request<Streaming<Order>>) -> Result<Response<Reply>, Status> {
        let (run, mut orders, mut index) = (self.start_stream(&request), request.into_inner(), 0);
        while run.read(index, &mut orders).await? {
            index += 1;
        }
        run.only_reply().await
    }

    async fn exchange(
        &self,
        request: Request<Streaming<Order>>,
    ) -> Result<Response<Replies>, Status> {
        let start = (self.start_stream(&request), request.into_inner(), 0);
        let plan = start.0.plan.clone();
        let replies = stream::try_unfold(start, |(run, mut orders, index)| async move {
            if !run.read(index, &mut orders).await? {
                return run.conclude().await.map(|()| None);
            }
            Ok(Some((run.reply(index).await, (run, orders, index + 1))))
        });
        Ok(respond(&plan, replies.boxed()))
    }
}
