//! Writes an answer, as well or as badly as asked.

use std::{
    io,
    ops::Range,
    thread,
    time::{Duration, Instant, SystemTime},
};

use crate::{
    Content, Fault, Framing, Shared,
    content::Bytes,
    server::{Answer, Body, Connection, Request},
};

const BLOCK_BYTES: u64 = 256 << 10;

/// Returns whether the connection may be used again.
pub fn answer(
    connection: &mut Connection,
    shared: &Shared,
    request: &Request,
    answer: Answer,
    fault: Option<Fault>,
) -> io::Result<bool> {
    if let Some(Fault::Silence) = fault {
        return wait_for_close(connection);
    }
    let manner = shared.state().manner.clone();
    let (framing, length) = match &answer.body {
        Body::Text(text) => (Framing::Length, text.len() as u64),
        Body::File { range, .. } => (manner.framing, range.end - range.start),
    };
    let mut head = format!(
        "HTTP/1.1 {} -\r\nDate: {}\r\n",
        answer.status,
        httpdate::fmt_http_date(SystemTime::now())
    );
    head.extend(
        answer
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n")),
    );
    head += &match framing {
        Framing::Length => format!("Content-Length: {length}\r\n\r\n"),
        Framing::Chunked => "Transfer-Encoding: chunked\r\n\r\n".into(),
        Framing::Close => "Connection: close\r\n\r\n".into(),
    };
    connection.stream().write_all(head.as_bytes())?;

    let limit = if let Some(Fault::CutAfter(bytes) | Fault::StallAfter(bytes)) = fault {
        bytes.min(length)
    } else {
        length
    };
    match answer.body {
        _ if request.method == "HEAD" => return Ok(framing != Framing::Close),
        Body::Text(text) => connection
            .stream()
            .write_all(&text.as_bytes()[..limit as usize])?,
        Body::File {
            name,
            content,
            range,
        } => {
            let rate = if let Some(Fault::Trickle(rate)) = fault {
                Some(rate)
            } else {
                manner.bytes_per_second_per_connection
            };
            let mut sender = Sender {
                connection,
                shared,
                name,
                content,
                framing,
                fault: &fault,
            };
            sender.paced(range.start..range.start + limit, rate)?;
        }
    }
    match fault {
        Some(Fault::StallAfter(_)) if limit < length => return wait_for_close(connection),
        _ if limit < length => return Ok(false),
        _ if framing == Framing::Chunked => connection.stream().write_all(b"0\r\n\r\n")?,
        _ => {}
    }
    connection.stream().flush()?;
    Ok(framing != Framing::Close)
}

fn wait_for_close(connection: &mut Connection) -> io::Result<bool> {
    io::copy(connection.stream(), &mut io::sink()).map(|_| false)
}

struct Sender<'a> {
    connection: &'a mut Connection,
    shared: &'a Shared,
    name: String,
    content: Content,
    framing: Framing,
    fault: &'a Option<Fault>,
}

impl Sender<'_> {
    fn paced(&mut self, range: Range<u64>, bytes_per_second: Option<u64>) -> io::Result<()> {
        let step =
            bytes_per_second.map_or(8 * BLOCK_BYTES, |rate| (rate / 20).clamp(1, BLOCK_BYTES));
        let started = Instant::now();
        let mut offset = range.start;
        while offset < range.end {
            let mut end = range.end.min(offset + step);
            match self.fault {
                Some(Fault::HoldAt(held, _)) if offset < held.start => end = end.min(held.start),
                Some(Fault::HoldAt(held, latch)) if offset == range.start.max(held.start) => {
                    latch.wait();
                    // The first write to a client that has left can succeed, and would count as sent.
                    if self.connection.has_left()? {
                        return Err(io::ErrorKind::BrokenPipe.into());
                    }
                }
                _ => {}
            }
            if let Some(rate) = bytes_per_second {
                let due =
                    started + Duration::from_secs_f64((end - range.start) as f64 / rate as f64);
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            // Counted first, so that a client never has bytes that the count lacks, and taken back if it has left.
            *self
                .shared
                .state()
                .sent
                .entry(self.name.clone())
                .or_default() += end - offset;
            self.block(offset..end).inspect_err(|_| {
                *self.shared.state().sent.get_mut(&self.name).unwrap() -= end - offset
            })?;
            offset = end;
        }
        Ok(())
    }

    fn block(&mut self, range: Range<u64>) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if let (Connection::Plain(socket), Bytes::Disk(file), Framing::Length, None) = (
            &*self.connection,
            self.content.bytes(),
            self.framing,
            self.fault,
        ) {
            let mut offset = range.start as i64;
            while let left @ 1.. = range.end - offset as u64 {
                nix::sys::sendfile::sendfile(socket, file, Some(&mut offset), left as usize)?;
            }
            return Ok(());
        }
        let mut bytes = self
            .content
            .read(range.start, (range.end - range.start) as usize);
        if let Some(Fault::FlipBit(at)) = self.fault
            && range.contains(at)
        {
            bytes[(at - range.start) as usize] ^= 1;
        }
        if self.framing == Framing::Chunked {
            bytes = [format!("{:x}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n"].concat();
        }
        self.connection.stream().write_all(&bytes)
    }
}
