//! Writes a response to its connection, with the framing, rate limit and fault that a test has set.

use std::{
    io,
    ops::Range,
    thread,
    time::{Duration, Instant, SystemTime},
};

use crate::{
    Content, Fault, Framing, Shared,
    content::Bytes,
    server::{Body, Connection, Request, Response},
};

const BLOCK_BYTES: u64 = 256 << 10;

/// Sends a response, and returns whether the connection may be used again.
pub fn write_response(
    connection: &mut Connection,
    shared: &Shared,
    request: &Request,
    response: Response,
    fault: Option<Fault>,
) -> io::Result<bool> {
    if let Some(Fault::Silence) = fault {
        wait_for_close(connection)?;
        return Ok(false);
    }

    if let Some(Fault::Late(delay)) = fault {
        thread::sleep(delay);
    }

    let behavior = shared.state().behavior.clone();
    let (framing, length) = match &response.body {
        Body::Text(text) => (Framing::Length, text.len() as u64),
        Body::File { range, .. } => (behavior.framing, range.end - range.start),
    };
    let head = format_head(&response, framing, length);
    connection.stream().write_all(head.as_bytes())?;
    if request.method == "HEAD" {
        return Ok(framing != Framing::Close);
    }

    let limit = match fault {
        Some(Fault::CutAfter(bytes) | Fault::StallAfter(bytes)) => bytes.min(length),
        _ => length,
    };
    match response.body {
        Body::Text(text) => connection
            .stream()
            .write_all(&text.as_bytes()[..limit as usize])?,
        Body::File {
            name,
            content,
            range,
        } => {
            let rate = match fault {
                Some(Fault::Trickle(rate)) => Some(rate),
                _ => behavior.bytes_per_second_per_connection,
            };
            let mut sender = Sender {
                connection,
                shared,
                name,
                content,
                framing,
                fault: &fault,
            };
            sender.send_range(range.start..range.start + limit, rate)?;
        }
    }

    if limit < length {
        if let Some(Fault::StallAfter(_)) = fault {
            wait_for_close(connection)?;
        }
        return Ok(false);
    }
    if framing == Framing::Chunked {
        connection.stream().write_all(b"0\r\n\r\n")?;
    }
    connection.stream().flush()?;
    Ok(framing != Framing::Close)
}

/// The status line and the headers, with the blank line that ends them.
fn format_head(response: &Response, framing: Framing, length: u64) -> String {
    let date = httpdate::fmt_http_date(SystemTime::now());
    let mut head = format!("HTTP/1.1 {} -\r\nDate: {date}\r\n", response.status);
    for (name, value) in &response.headers {
        head += &format!("{name}: {value}\r\n");
    }
    match framing {
        Framing::Length => head += &format!("Content-Length: {length}\r\n\r\n"),
        Framing::Chunked => head += "Transfer-Encoding: chunked\r\n\r\n",
        Framing::Close => head += "Connection: close\r\n\r\n",
    }
    head
}

fn wait_for_close(connection: &mut Connection) -> io::Result<()> {
    io::copy(connection.stream(), &mut io::sink())?;
    Ok(())
}

/// Sends the body of a file.
struct Sender<'a> {
    connection: &'a mut Connection,
    shared: &'a Shared,
    name: String,
    content: Content,
    framing: Framing,
    fault: &'a Option<Fault>,
}

impl Sender<'_> {
    /// Sends a range block by block, within the rate limit, and waits at a hold.
    fn send_range(&mut self, range: Range<u64>, bytes_per_second: Option<u64>) -> io::Result<()> {
        let block_size =
            bytes_per_second.map_or(8 * BLOCK_BYTES, |rate| (rate / 20).clamp(1, BLOCK_BYTES));
        let started = Instant::now();
        let mut offset = range.start;
        while offset < range.end {
            let mut end = range.end.min(offset + block_size);
            match self.fault {
                Some(Fault::HoldAt(held, _)) if offset < held.start => end = end.min(held.start),
                Some(Fault::HoldAt(held, latch)) if offset == range.start.max(held.start) => {
                    latch.wait();
                    // Check for a client that has gone, because the first write to it can succeed
                    // and would count as sent.
                    if self.connection.is_closed_by_client()? {
                        return Err(io::ErrorKind::BrokenPipe.into());
                    }
                }
                _ => {}
            }

            if let Some(rate) = bytes_per_second {
                let seconds = (end - range.start) as f64 / rate as f64;
                let due = started + Duration::from_secs_f64(seconds);
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }

            self.count_and_write(offset..end)?;
            offset = end;
        }
        Ok(())
    }

    /// Counts a block before writing it, so that a client never has bytes that the count lacks.
    /// If the write fails, the count is taken back.
    fn count_and_write(&mut self, range: Range<u64>) -> io::Result<()> {
        let length = range.end - range.start;
        let name = self.name.clone();
        *self.shared.state().sent.entry(name).or_default() += length;

        let outcome = self.write_block(range);
        if outcome.is_err() {
            *self.shared.state().sent.get_mut(&self.name).unwrap() -= length;
        }
        outcome
    }

    fn write_block(&mut self, range: Range<u64>) -> io::Result<()> {
        // Use `sendfile` if the bytes go from disk to the socket unchanged.
        #[cfg(target_os = "linux")]
        if let (Connection::Plain(socket), Bytes::Disk { file, start }, Framing::Length, None) = (
            &*self.connection,
            self.content.bytes(),
            self.framing,
            self.fault,
        ) {
            let mut offset = (start + range.start) as i64;
            while (offset as u64) < start + range.end {
                let left = start + range.end - offset as u64;
                nix::sys::sendfile::sendfile(socket, file, Some(&mut offset), left as usize)?;
            }
            return Ok(());
        }

        let length = (range.end - range.start) as usize;
        let mut bytes = self.content.read(range.start, length);
        if let Some(Fault::FlipBit(at)) = self.fault
            && range.contains(at)
        {
            bytes[(at - range.start) as usize] ^= 1;
        }
        if self.framing == Framing::Chunked {
            let chunk_header = format!("{:x}\r\n", bytes.len());
            bytes = [chunk_header.as_bytes(), &bytes, b"\r\n"].concat();
        }
        self.connection.stream().write_all(&bytes)
    }
}
