//! Writes one response to a connection.

use std::{
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream::BoxStream};
use http::{HeaderMap, StatusCode};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::TcpStream,
    time::timeout,
};

use super::{KEEP_WAITING_INTERVAL, Server};

/// A client that takes nothing for this long is dropped.
const SEND_TIMEOUT: Duration = Duration::from_secs(300);
/// Sent one by one, these keep a client waiting for thirteen hours.
const HELD_BACK_BYTES: usize = 16 << 10;
/// A thread sends this much of one file, and then lets other files have their turn.
const BYTES_PER_TURN: u64 = 32 << 20;

pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
}

pub enum Body {
    Bytes(Bytes),
    /// The client gets the last byte only if the stream ends without an error.
    Stream {
        length: u64,
        parts: BoxStream<'static, io::Result<Part>>,
    },
    /// For HEAD, with the length to state.
    Omitted(Option<u64>),
}

pub enum Part {
    Bytes(Bytes),
    /// Nothing of it is held back, so it must be known to be right, with all that came before.
    File(File, Range<u64>),
}

pub(super) struct Writer<'a> {
    stream: &'a mut TcpStream,
    server: &'a Server,
}

/// What a thread needs to send a file.
struct Sending {
    socket: OwnedFd,
    file: File,
}

impl<'a> Writer<'a> {
    pub fn new(stream: &'a mut TcpStream, server: &'a Server) -> Self {
        Self { stream, server }
    }

    /// Of the interim responses, this is the only one that every common client skips.
    pub async fn send_continue(&mut self) -> io::Result<()> {
        self.write(b"HTTP/1.1 100 Continue\r\n\r\n").await
    }

    pub async fn send(
        &mut self,
        response: Response,
        is_head: bool,
        keeps_alive: bool,
    ) -> io::Result<()> {
        self.write(&head_of(&response, keeps_alive)).await?;
        match response.body {
            Body::Bytes(bytes) if !is_head => self.write_body(&bytes).await,
            Body::Stream { length, parts } if !is_head => self.send_stream(length, parts).await,
            _ => Ok(()),
        }
    }

    async fn send_stream(
        &mut self,
        length: u64,
        mut parts: BoxStream<'static, io::Result<Part>>,
    ) -> io::Result<()> {
        let wrong_length = || io::Error::other("a body has another length than it stated");
        let mut left = length;
        let mut held = Vec::new();
        loop {
            let Ok(next) = timeout(KEEP_WAITING_INTERVAL, parts.next()).await else {
                if held.len() > 1 {
                    self.write_body(&[held.remove(0)]).await?;
                }
                continue;
            };
            match next.transpose()? {
                Some(Part::Bytes(bytes)) => {
                    left = left
                        .checked_sub(bytes.len() as u64)
                        .ok_or_else(wrong_length)?;
                    self.send_all_but_the_end(&mut held, &bytes).await?;
                }
                Some(Part::File(file, range)) => {
                    left = left
                        .checked_sub(range.end - range.start)
                        .ok_or_else(wrong_length)?;
                    self.write_body(&std::mem::take(&mut held)).await?;
                    self.send_file(file, range).await?;
                }
                None if left == 0 => return self.write_body(&held).await,
                None => return Err(wrong_length()),
            }
        }
    }

    async fn send_all_but_the_end(&mut self, held: &mut Vec<u8>, bytes: &[u8]) -> io::Result<()> {
        let (start, end) = bytes.split_at(bytes.len().saturating_sub(HELD_BACK_BYTES));
        let released = (held.len() + end.len()).saturating_sub(HELD_BACK_BYTES);
        self.write_body(&held[..released]).await?;
        self.write_body(start).await?;
        held.drain(..released);
        held.extend_from_slice(end);
        Ok(())
    }

    /// The file is read on another thread, since it may have to come from the disk.
    async fn send_file(&mut self, file: File, mut range: Range<u64>) -> io::Result<()> {
        let socket = self.stream.as_fd().try_clone_to_owned()?;
        let sending = Arc::new(Sending { socket, file });
        while !range.is_empty() {
            timeout(SEND_TIMEOUT, self.until_writable()).await??;
            let _turn = self.server.sending_threads.acquire().await;
            let sending = sending.clone();
            let turn = range.start..range.end.min(range.start + BYTES_PER_TURN);
            let sent = tokio::task::spawn_blocking(move || sending.until_full(turn)).await??;
            self.server.handler.count_sent(sent);
            range.start += sent;
        }
        Ok(())
    }

    /// The socket itself is asked, since the runtime has not seen the other thread fill it.
    async fn until_writable(&self) -> io::Result<()> {
        let check = || {
            let mut socket = [PollFd::new(self.stream.as_fd(), PollFlags::POLLOUT)];
            match poll(&mut socket, PollTimeout::ZERO) {
                Ok(0) => Err(ErrorKind::WouldBlock.into()),
                _ => Ok(()),
            }
        };
        self.stream.async_io(Interest::WRITABLE, check).await
    }

    async fn write_body(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write(bytes).await?;
        self.server.handler.count_sent(bytes.len() as u64);
        Ok(())
    }

    async fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            timeout(SEND_TIMEOUT, self.stream.write_buf(&mut bytes)).await??;
        }
        Ok(())
    }
}

impl Sending {
    /// Sends until the socket's buffer is full, and returns how much that was.
    fn until_full(&self, range: Range<u64>) -> io::Result<u64> {
        let mut offset = range.start;
        while offset < range.end {
            match self.send_some(offset, (range.end - offset) as usize) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(sent) => offset += sent as u64,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(offset - range.start)
    }

    #[cfg(target_os = "linux")]
    fn send_some(&self, offset: u64, length: usize) -> io::Result<usize> {
        let mut offset = offset as _;
        Ok(nix::sys::sendfile::sendfile(
            &self.socket,
            &self.file,
            Some(&mut offset),
            length,
        )?)
    }

    #[cfg(not(target_os = "linux"))]
    fn send_some(&self, offset: u64, length: usize) -> io::Result<usize> {
        let mut bytes = vec![0; length.min(128 << 10)];
        let read = std::os::unix::fs::FileExt::read_at(&self.file, &mut bytes, offset)?;
        Ok(nix::unistd::write(&self.socket, &bytes[..read])?)
    }
}

fn head_of(response: &Response, keeps_alive: bool) -> Vec<u8> {
    let mut head = format!("HTTP/1.1 {}\r\n", response.status);
    let length = match &response.body {
        Body::Bytes(bytes) => Some(bytes.len() as u64),
        Body::Stream { length, .. } => Some(*length),
        Body::Omitted(length) => *length,
    };
    if let Some(length) = length {
        head += &format!("content-length: {length}\r\n");
    }
    if !keeps_alive {
        head += "connection: close\r\n";
    }

    let mut head = head.into_bytes();
    for (name, value) in &response.headers {
        head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    head
}
