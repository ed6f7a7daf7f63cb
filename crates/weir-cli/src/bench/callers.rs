//! The echo service's clients on a channel of Weir's: native, tonic's and raw.

use bytes::Bytes;
use tonic::{Status, Streaming};
use weir_rpc::native::{self, ReplyStream};
use weir_rpc::{Channel, Method};

use super::bare::{Bare, Handler};
use super::load::Caller;
use super::stub::impl_stub;
use crate::echo::MAX_MESSAGE_BYTES;
use crate::echo::proto::native_native::NativeClient;
use crate::echo::proto::tonic_client::TonicClient;

impl_stub!(NativeClient, ReplyStream);
impl_stub!(TonicClient<Channel>, Streaming);

pub(super) fn native(channel: Channel) -> NativeClient {
    NativeClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

pub(super) fn tonic(channel: Channel) -> TonicClient<Channel> {
    TonicClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

pub(super) fn raw(channel: Channel) -> native::Client {
    native::Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

impl Caller for Bare<native::Client> {
    async fn echo(&mut self, data: Bytes) -> Result<Bytes, Status> {
        static METHODS: [Method; 3] = [
            Method::from_static("/weir.echo.Raw/Echo"),
            Method::from_static("/weir.echo.Raw/EchoLater"),
            Method::from_static("/weir.echo.Raw/EchoBulk"),
        ];
        self.0.raw(&METHODS[self.1 as usize], data).await
    }

    fn for_bulk(self) -> Self {
        Self(self.0, Handler::EchoBulk)
    }
}
