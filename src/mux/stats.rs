//! What a multiplexer tells its operator.

use std::fmt;

use prost::Message;

/// The most ports that fit in an answer beside the rest.
const MAX_PORTS: usize = 1000;

/// What a [`Multiplexer`](super::Multiplexer) holds now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MultiplexerStats {
    /// Endpoints that are attached. Most processes have one.
    pub endpoints: u64,
    /// The ports that servers have registered, up to the lowest 1,000.
    pub ports: Vec<u16>,
    /// Connections of its processes that pass through it.
    pub sessions: u64,
    /// Its own connections to multiplexers, in both directions.
    pub trunks: u64,
    /// The RDMA queue pairs of those.
    pub queue_pairs: u64,
    /// Packets that are on their way through it.
    pub buffered_bytes: u64,
}

#[derive(Message)]
struct Report {
    #[prost(uint64, tag = "1")]
    endpoints: u64,
    #[prost(uint32, repeated, tag = "2")]
    ports: Vec<u32>,
    #[prost(uint64, tag = "3")]
    sessions: u64,
    #[prost(uint64, tag = "4")]
    trunks: u64,
    #[prost(uint64, tag = "5")]
    queue_pairs: u64,
    #[prost(uint64, tag = "6")]
    buffered_bytes: u64,
}

impl MultiplexerStats {
    pub(super) fn encode(self) -> Vec<u8> {
        let Self { endpoints, ports, sessions, trunks, queue_pairs, buffered_bytes } = self;
        let ports = ports.into_iter().take(MAX_PORTS).map(u32::from).collect();
        Report { endpoints, ports, sessions, trunks, queue_pairs, buffered_bytes }.encode_to_vec()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, prost::DecodeError> {
        let Report { endpoints, ports, sessions, trunks, queue_pairs, buffered_bytes } =
            Report::decode(bytes)?;
        let ports = ports.into_iter().filter_map(|port| port.try_into().ok()).collect();
        Ok(Self { endpoints, ports, sessions, trunks, queue_pairs, buffered_bytes })
    }
}

impl fmt::Display for MultiplexerStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "endpoints       {}", self.endpoints)?;
        writeln!(f, "ports           {:?}", self.ports)?;
        writeln!(f, "sessions        {}", self.sessions)?;
        writeln!(f, "trunks          {}", self.trunks)?;
        writeln!(f, "queue pairs     {}", self.queue_pairs)?;
        write!(f, "buffered bytes  {}", self.buffered_bytes)
    }
}

#[test]
fn a_report_has_the_bytes_of_wire_version_1() {
    let bytes = b"\x08\x01\x12\x01\x02\x18\x03\x20\x04\x28\x05\x30\x06";
    let stats = MultiplexerStats {
        endpoints: 1,
        ports: vec![2],
        sessions: 3,
        trunks: 4,
        queue_pairs: 5,
        buffered_bytes: 6,
    };
    assert_eq!(MultiplexerStats::decode(bytes).as_ref(), Ok(&stats));
    assert_eq!(stats.encode(), bytes);
}
