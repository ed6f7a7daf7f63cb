//! Stands in for a long path: passes TCP sockets on, and delays every byte by a fixed time.
//!
//! It has no limit on its rate and loses nothing, so only the programs' own windows limit them.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Dropping it stops it from accepting. Its sockets end with the programs' own.
pub(crate) struct Relay {
    pub(crate) port: u16,
    listener: TcpListener,
}

impl Relay {
    pub(crate) fn start(server_port: u16, delay: Duration) -> anyhow::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let accepting = listener.try_clone()?;
        thread::spawn(move || -> std::io::Result<()> {
            loop {
                let (near, far) = (
                    accepting.accept()?.0,
                    TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?,
                );
                for (from, to) in [(&near, &far), (&far, &near)] {
                    to.set_nodelay(true)?;
                    pass_on(from.try_clone()?, to.try_clone()?, delay);
                }
            }
        });
        Ok(Self { port: listener.local_addr()?.port(), listener })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

fn pass_on(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (sender, pieces) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let _ = pieces.into_iter().try_for_each(|(due, piece)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&piece)
        });
        to.shutdown(Shutdown::Write)
    });
}
