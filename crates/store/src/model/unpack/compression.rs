//! Decompresses an archive, or a single file.

use std::{
    fmt,
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read},
};

use flate2::bufread::MultiGzDecoder;

/// The memory that the xz decoder may use. It is twice what the output of `xz -9` needs.
const MAX_XZ_MEMORY_KIB: u32 = 130 << 10;

/// Decompresses gzip, zstd, xz or bzip2, and leaves any other content as it is. The format is
/// detected from the first bytes, since some tools give their layers the wrong media type.
pub fn decompressed(mut file: BufReader<File>) -> io::Result<Box<dyn Read>> {
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(Gzip(MultiGzDecoder::new(file))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new_mem_limit(
            file,
            true,
            MAX_XZ_MEMORY_KIB,
        )),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(file))
        }
        _ => Box::new(file),
    })
}

/// Whether the decoder has read a complete gzip or bzip2 stream, and the bytes that follow do not
/// start another one. Some tools pad their output like that.
pub fn is_padding_after_stream(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| {
        cause.is::<NoGzipHeader>() || cause.downcast_ref() == Some(&bzip2::Error::DataMagic)
    })
}

/// Gives a missing header an error type of its own, which flate2 does not.
struct Gzip(MultiGzDecoder<BufReader<File>>);

impl Read for Gzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            if error.kind() == ErrorKind::InvalidInput && self.0.header().is_none() {
                io::Error::new(ErrorKind::InvalidInput, NoGzipHeader)
            } else {
                error
            }
        })
    }
}

#[derive(Debug)]
struct NoGzipHeader;

impl fmt::Display for NoGzipHeader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("invalid gzip header")
    }
}

impl std::error::Error for NoGzipHeader {}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    fn error_of(content: &[u8]) -> io::Error {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        file.rewind().unwrap();
        io::copy(
            &mut decompressed(BufReader::new(file)).unwrap(),
            &mut io::sink(),
        )
        .unwrap_err()
    }

    #[test]
    fn padding_is_told_from_damage_at_any_byte_of_the_stream() {
        let content = &b"weights"[..];
        let mut gzip = Vec::new();
        flate2::read::GzEncoder::new(content, Default::default())
            .read_to_end(&mut gzip)
            .unwrap();
        let mut bzip2 = Vec::new();
        bzip2::read::BzEncoder::new(content, Default::default())
            .read_to_end(&mut bzip2)
            .unwrap();

        for stream in [gzip, bzip2] {
            assert!(is_padding_after_stream(&error_of(
                &[&stream[..], &[0; 512]].concat()
            )));
            // The first ten bytes are the header.
            for index in 10..stream.len() {
                let mut damaged = stream.clone();
                damaged[index] ^= 0xff;
                assert!(
                    !is_padding_after_stream(&error_of(&damaged)),
                    "damaged at {index}"
                );
                assert!(
                    !is_padding_after_stream(&error_of(&stream[..index])),
                    "cut at {index}"
                );
            }
        }
    }
}
