//! Answers a gRPC client, by making each of its calls again on a connection to the server.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, OptionFuture, join};
use h2::server::{Builder, Connection, SendResponse};
use h2::{Reason, RecvStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use tokio::task::JoinSet;
use tonic::{Code, Status};

use super::budget::Budget;
use super::http2::{CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES, make_fit_for_http2, make_head};
use super::receive::Messages;
use super::send::{Stop, relay};
use crate::connect::translator::{Entrance, GrpcClient, Io};
use crate::protocol::{MAX_PATH_BYTES, MethodId, MethodName, Role};
use crate::rpc::attachments;
use crate::rpc::deframe::Deframed;
use crate::rpc::inbound::{Inbound, Part};
use crate::rpc::metadata::{self, MAX_METADATA_BYTES};
use crate::rpc::outbound::Outbound;
use crate::rpc::outgoing::OutgoingRequest;
use crate::rpc::status::{from_call_error, never_sent, was_never_sent};
use crate::rpc::upload::Upload;

/// At shutdown, how long a client with no calls left has to acknowledge the go-away.
const LINGER: Duration = Duration::from_millis(500);

pub(super) struct Downstream {
    connection: Connection<Box<dyn Io>, Bytes>,
    budget: Budget,
}

impl GrpcClient for Downstream {
    fn serve<'a>(
        self: Box<Self>,
        entrance: &'a Entrance,
        draining: BoxFuture<'a, ()>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let outcome = self.pass_calls_on(entrance, draining).await;
            tracing::debug!(?outcome, "gRPC connection closed");
        })
    }
}

impl Downstream {
    pub(super) async fn accept(
        socket: Box<dyn Io>,
        max_calls: u16,
        budget: Budget,
    ) -> Result<Self, h2::Error> {
        let mut settings = Builder::new();
        settings
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_concurrent_streams(max_calls.into())
            // A client may give up all its calls at once, before this end has looked at them.
            .max_pending_accept_reset_streams(max_calls.into())
            .max_header_list_size(MAX_METADATA_BYTES as u32);
        Ok(Self { connection: settings.handshake(socket).await?, budget })
    }

    async fn pass_calls_on(
        self,
        entrance: &Entrance,
        mut draining: BoxFuture<'_, ()>,
    ) -> Result<(), h2::Error> {
        let (Self { mut connection, budget }, mut calls) = (self, JoinSet::new());
        let (mut is_draining, mut window) = (false, budget.window());
        let outcome = loop {
            tokio::select! {
                biased;
                () = &mut draining, if !is_draining => {
                    is_draining = true;
                    connection.graceful_shutdown();
                }
                Some(_) = calls.join_next() => {}
                Ok(()) = window.changed() => connection.set_target_window_size(*window.borrow()),
                accepted = connection.accept() => {
                    let Some(Ok((request, respond))) = accepted else {
                        break accepted.and_then(Result::err).map_or(Ok(()), Err);
                    };
                    if !is_grpc(&request) {
                        turn_away(respond);
                        continue;
                    }
                    let (reply, upload) = match start(entrance, request, &budget) {
                        Ok((reply, upload)) => (Ok(reply), upload),
                        Err(status) => (Err(status), None),
                    };
                    // The server has closed its side, so the client must connect again.
                    if reply.as_ref().is_err_and(was_never_sent) {
                        is_draining = true;
                        connection.graceful_shutdown();
                    }
                    calls.spawn(join(answer(reply, respond), OptionFuture::from(upload)));
                }
                () = async { tokio::time::sleep(LINGER).await }, if is_draining => {
                    if !connection.has_streams() {
                        break Ok(());
                    }
                }
            }
        };
        // Uploads that have arrived whole are still passed on.
        drop(connection);
        while calls.join_next().await.is_some() {}
        outcome
    }
}

fn is_grpc(request: &Request<RecvStream>) -> bool {
    let content_type = request.headers().get(CONTENT_TYPE).map_or(&[][..], |it| it.as_bytes());
    let rest = content_type.strip_prefix(b"application/grpc");
    request.method() == Method::POST && matches!(rest, Some([] | [b'+' | b';', ..]))
}

/// gRPC's own errors have the HTTP status 200, which other clients would take for success.
fn turn_away(mut respond: SendResponse<Bytes>) {
    let mut response = Response::new(());
    *response.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
    let text = Bytes::from_static(b"This port takes gRPC: a POST of application/grpc.\n");
    let _ = respond.send_response(response, false).and_then(|mut body| body.send_data(text, true));
}

/// Starts a call, and returns its reply and what sends the rest of its request.
fn start(
    entrance: &Entrance,
    request: Request<RecvStream>,
    budget: &Budget,
) -> Result<(Inbound, Option<impl Future<Output = ()> + use<>>), Status> {
    let (parts, stream) = request.into_parts();
    if parts.uri.path().len() > MAX_PATH_BYTES {
        return Err(Status::unimplemented(format!("no path has more than {MAX_PATH_BYTES} bytes")));
    }
    // Strangers choose these paths, so they must not use up the identifiers of the process.
    let method = MethodName { id: MethodId::SPARE, path: parts.uri.path().to_owned().into() };
    let mut request = OutgoingRequest::default();
    request.set_head(&parts.headers, &parts.extensions)?;
    let messages = Deframed::new(Messages::body(stream, budget.clone()), Role::Client);
    let mut outbound = Outbound::new(messages);
    request.start.item = outbound.first(&mut Context::from_waker(Waker::noop())).transpose()?;
    let call = entrance.start(&method, request.timeout, &request.start.items());
    let mut call =
        call.ok_or_else(|| never_sent(Status::unavailable("the connection is closing")))?;
    if !request.has_more() {
        return Ok((Inbound::reply(Some(call)), None));
    }
    // When the client resets its stream, all of the request may already be in h2's buffers.
    call.keep_upload();
    let mut reply = Inbound::reply(Some(call));
    let upload = Upload::new(outbound.boxed()).run(&mut reply, None);
    Ok((reply, upload))
}

/// Returning lets go of the call, which cancels it if it is not over.
async fn answer(reply: Result<Inbound, Status>, mut respond: SendResponse<Bytes>) {
    let mut reply = match reply {
        Ok(reply) => reply,
        Err(status) => return fail(respond, &status),
    };
    let begun = poll_fn(|cx| match respond.poll_reset(cx) {
        Poll::Ready(_) => Poll::Ready(None),
        Poll::Pending => reply.poll_begun(cx).map(Some),
    });
    match begun.await {
        Some(Ok(())) => {}
        Some(Err(error)) => {
            return fail(respond, &reply.fail(from_call_error(&error, Role::Client)));
        }
        None => return,
    }
    if reply.is_trailers_only() {
        return match poll_fn(|cx| reply.poll_part(cx, 0)).await {
            Ok(Part::End(Some(tail))) => drop(respond.send_response(response(tail.1), true)),
            Ok(_) => unreachable!("a tail has been seen"),
            Err(status) => fail(respond, &status),
        };
    }
    let mut headers = HeaderMap::new();
    match poll_fn(|cx| reply.poll_head(cx, &mut headers)).await {
        Ok(()) if reply.has_attachments() => return fail(respond, &attachments::not_over_grpc()),
        Ok(()) => {}
        Err(status) => return fail(respond, &status),
    }
    let Ok(mut stream) = respond.send_response(response(headers), false) else { return };
    let mut trailers = match relay(&mut reply, &mut stream).await {
        Stop::End(trailers) => trailers.unwrap_or_else(metadata::success_trailers),
        Stop::Failed(status) => trailers_of(&status),
        Stop::Unwanted => return,
    };
    make_fit_for_http2(&mut trailers);
    let _ = stream.send_trailers(trailers);
}

fn fail(mut respond: SendResponse<Bytes>, status: &Status) {
    // gRPC clients know that such a call has not run, and make it again by themselves.
    if status.code() == Code::Unavailable && was_never_sent(status) {
        return respond.send_reset(Reason::REFUSED_STREAM);
    }
    let _ = respond.send_response(response(trailers_of(status)), true);
}

fn trailers_of(status: &Status) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    // The code goes in first, and nothing in a status of Weir's own can fail.
    let _ = status.add_header(&mut trailers);
    trailers
}

fn response(mut headers: HeaderMap) -> Response<()> {
    make_head(&mut headers);
    let mut response = Response::new(());
    *response.headers_mut() = headers;
    response
}
