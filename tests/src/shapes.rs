//! A service over plain serde types.

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tonic::{Request, Response, Status, Streaming};

use crate::pb::shapes_server::Shapes;

/// A message with each kind of variant.
#[allow(missing_docs)]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Point,
    Circle(u32),
    Polygon { name: Option<String>, corners: Vec<(f64, f64)> },
}

/// Implements `suite.Shapes`.
#[derive(Clone, Copy, Debug)]
pub struct Geometer;

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Shapes for Geometer {
    type CirclesStream = BoxStream<'static, Result<Shape, Status>>;
    type MirrorEachStream = Streaming<Shape>;

    async fn mirror(&self, request: Request<Shape>) -> Answer<Shape> {
        Ok(Response::new(request.into_inner()))
    }

    async fn circles(&self, request: Request<u32>) -> Answer<Self::CirclesStream> {
        Ok(Response::new(stream::iter(0..request.into_inner()).map(Shape::Circle).map(Ok).boxed()))
    }

    async fn count(&self, request: Request<Streaming<Shape>>) -> Answer<usize> {
        Ok(Response::new(request.into_inner().try_collect::<Vec<_>>().await?.len()))
    }

    async fn mirror_each(&self, request: Request<Streaming<Shape>>) -> Answer<Streaming<Shape>> {
        Ok(Response::new(request.into_inner()))
    }
}
