//! The grid: every shape of call at every size, on each link and with each kind of stub, beside tonic.

use crate::row::{Contender, Figure, Group, Row, Side, Target};

/// A way to call, and the options that it takes.
pub(crate) struct Shape {
    pub(crate) name: &'static str,
    options: &'static str,
    pub(crate) figure: Figure,
}

pub(crate) const SHAPES: [Shape; 5] = [
    Shape { name: "one call", options: "", figure: Figure::P50 },
    Shape { name: "eight calls", options: "--in-flight 8", figure: Figure::Rate },
    Shape { name: "server stream", options: "--stream server", figure: Figure::Rate },
    Shape { name: "client stream", options: "--stream client", figure: Figure::Rate },
    Shape { name: "echoed stream", options: "--stream both --in-flight 16", figure: Figure::Rate },
];

/// Each link and kind of stub, with its options.
pub(crate) const PATHS: [(&str, &str); 4] = [
    ("shm, native", "--link shm"),
    ("shm, tonic stubs", "--link shm --api tonic"),
    ("tcp, native", "--link tcp"),
    ("tcp, tonic stubs", "--link tcp --api tonic"),
];

const TUNINGS: [&str; 3] = ["", "--window 4m --frame 128k", "--window 8m --frame 1m"];
/// A neighbour is far enough from its power of two to lie on the other side of a threshold there,
/// whatever the headers add.
const NEIGHBOUR_BYTES: usize = 64;
/// A message of this size just fits in one packet.
const ONE_PACKET_BYTES: usize = 4500;

impl Shape {
    /// The powers of two from 16 B to 16 MiB. A single call, which shows a threshold best, also
    /// has their neighbours.
    pub(crate) fn sizes(&self) -> Vec<usize> {
        let mut sizes: Vec<usize> = (4..=24).map(|power| 1 << power).collect();
        if self.figure == Figure::P50 {
            let powers = (10..=24).map(|power| 1 << power);
            sizes.extend(powers.flat_map(|size| [size - NEIGHBOUR_BYTES, size + NEIGHBOUR_BYTES]));
            sizes.extend([ONE_PACKET_BYTES, ONE_PACKET_BYTES + 2 * NEIGHBOUR_BYTES]);
        }
        sizes.sort_unstable();
        sizes
    }

    pub(crate) fn title(&self, size: usize, path: &str) -> String {
        format!("{path}, {} of {}", self.name, size_in_words(size))
    }

    fn row(&self, size: usize, (path, path_options): (&str, &str)) -> Row {
        // Large messages need longer, to be many and to have their memory warm.
        let stretch = (size >> 19).clamp(1, 8);
        let options =
            |own: &str| &*format!("{} --size {size} {own} +stretch {stretch}", self.options).leak();
        let lead = match (path, self.name, size) {
            ("shm, native", "eight calls", 0x10_0000) => 5.0,
            ("shm, tonic stubs", "eight calls", 0x10_0000) => 2.5,
            (_, _, 4096..) if path.starts_with("shm") => 1.5,
            _ => 1.0,
        };
        Row {
            group: Group::Grid,
            title: self.title(size, path).leak(),
            figure: self.figure,
            weir: Side(Contender::Weir, vec![options(path_options)].leak()),
            peer: Side(Contender::Tonic, Vec::from(TUNINGS.map(options)).leak()),
            target: Some(Target::Ahead(lead)),
        }
    }
}

pub(crate) fn size_in_words(size: usize) -> String {
    match size.trailing_zeros() {
        20.. => format!("{} MiB", size >> 20),
        10.. => format!("{} KiB", size >> 10),
        _ => format!("{size} B"),
    }
}

pub(crate) fn rows() -> impl Iterator<Item = Row> {
    let cells =
        SHAPES.iter().flat_map(|shape| shape.sizes().into_iter().map(move |size| (shape, size)));
    cells.flat_map(|(shape, size)| PATHS.map(|path| shape.row(size, path)))
}
