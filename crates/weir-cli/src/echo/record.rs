//! What both ends of a real call agree on, and the server's handler for it.

use tonic::{Request, Response, Status};

use super::proto::Record;

/// A made-up bearer token of 128 bytes, which guards nothing.
pub(crate) const AUTHORIZATION: &str = "Bearer \
    q3Zk8vTn1LxWc7RbYe0HsJ5uMa9PdG2fKi4OwVt6NyBh-Ul_XrEoC3jSg8DmQz1A\
    p7FbI5nTe2WkY9cLv0RxH4sMu6JaZd8GoK1iNw3Ot-Vy5Bh_Ul7XrEq9CjS2gPfm";

const _: () = assert!(AUTHORIZATION.len() == "Bearer ".len() + 128);

/// Gives the record back, if it came with the token, its own id and a deadline.
pub(super) fn echo(request: Request<Record>) -> Result<Response<Record>, Status> {
    let metadata = request.metadata();
    if metadata.get("authorization").is_none_or(|token| token != AUTHORIZATION) {
        return Err(Status::unauthenticated("the token is missing or wrong"));
    }
    let id = metadata.get("x-request-id").and_then(|id| id.to_str().ok()?.parse().ok());
    if id != Some(request.get_ref().id) {
        return Err(Status::invalid_argument("x-request-id is missing, or is not the record's id"));
    }
    if !metadata.contains_key("grpc-timeout") {
        return Err(Status::invalid_argument("the call has no deadline"));
    }
    Ok(Response::new(request.into_inner()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_lacks_any_part_is_refused() {
        let parts =
            [("authorization", AUTHORIZATION), ("x-request-id", "7"), ("grpc-timeout", "1S")];
        let is_answered = |id, left_out| {
            let mut request = Request::new(Record { id, ..Record::default() });
            for (key, value) in parts.into_iter().filter(|&(key, _)| key != left_out) {
                request.metadata_mut().insert(key, value.parse().unwrap());
            }
            echo(request).is_ok()
        };
        assert!(is_answered(7, "") && !is_answered(8, ""));
        assert!(parts.iter().all(|(key, _)| !is_answered(7, key)));
    }
}
