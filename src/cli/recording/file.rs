//! Reading a file, and telling its format by what is in it.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use super::input::Input;
use super::{Problem, rmm};
use crate::cli::Progress;
use crate::units::Readable;

/// Of the file, once unpacked. Real ones reach hundreds of MB.
const MAX_BYTES: usize = 2 << 30;
/// A download may gzip a file that already is.
const MAX_GZIP_LAYERS: usize = 3;
/// The format is told from this many bytes.
const HEAD_BYTES: u64 = 1 << 14;
/// Progress is shown between pieces of this size.
const PIECE_BYTES: u64 = 1 << 20;

pub(super) enum Format {
    Pickle,
    Json,
    Rmm(rmm::Header),
}

/// All of it is unpacked first, so that a file that is damaged or too large is refused early.
pub(super) fn read(path: &Path, progress: &mut Progress) -> Result<(Format, Input), Problem> {
    let file = File::open(path).map_err(|error| format!("can't be opened: {error}"))?;
    if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_BYTES as u64) {
        return Err(too_large());
    }
    let mut input: Box<dyn Read> = Box::new(file);
    for _ in 0..=MAX_GZIP_LAYERS {
        let mut head = Vec::new();
        input.by_ref().take(HEAD_BYTES).read_to_end(&mut head).map_err(describe)?;
        if head.starts_with(&[0x1f, 0x8b]) {
            input = Box::new(MultiGzDecoder::new(Cursor::new(head).chain(input)));
            continue;
        }
        let format = recognise(&head)?;
        return Ok((format, read_to_limit(head, input, progress)?));
    }
    Err(format!("is gzipped more than {MAX_GZIP_LAYERS} times over"))
}

/// UTF-8, unless a byte-order mark says otherwise, as in what PowerShell and spreadsheets save.
pub(super) fn as_text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

fn read_to_limit(
    mut piece: Vec<u8>,
    mut rest: impl Read,
    progress: &mut Progress,
) -> Result<Input, Problem> {
    let mut input = Input::default();
    while !piece.is_empty() {
        input.push(std::mem::replace(&mut piece, Vec::with_capacity(PIECE_BYTES as usize)));
        if input.len() > MAX_BYTES {
            return Err(too_large());
        }
        progress.update(|| format!("read {} of the file", Readable(input.len())));
        rest.by_ref().take(PIECE_BYTES).read_to_end(&mut piece).map_err(describe)?;
    }
    Ok(input)
}

fn describe(error: io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            "is cut short: it ends in the middle of its gzip data".into()
        }
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
            format!("is damaged, and can't be unpacked: {error}")
        }
        _ => format!("can't be read: {error}"),
    }
}

fn too_large() -> Problem {
    format!("is over the limit of {}, unpacked", Readable(MAX_BYTES))
}

/// Names the things that people pass by mistake.
fn recognise(start: &[u8]) -> Result<Format, Problem> {
    let text = as_text(start);
    let problem = match start.trim_ascii_start() {
        [0x80, ..] => return Ok(Format::Pickle),
        [b'P', b'K', 0..=8, ..] => {
            "is a zip archive: unpack it, save a spreadsheet as CSV, or if torch.save wrote it, \
             use torch.cuda.memory._dump_snapshot instead"
        }
        [b'B', b'Z', b'h', ..] | [0xfd, b'7', b'z', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            "is compressed with something other than gzip: unpack it first"
        }
        _ if start.get(257..262) == Some(b"ustar") => "is a tar archive: unpack it first",
        _ => match text.trim_ascii_start().chars().next() {
            None => "is empty",
            Some('[') if text.lines().next().is_some_and(is_debug_line) => {
                "is RMM's debug log, not its allocation log: record that with \
                 rmm.reinitialize(logging=True, log_file_name=\"rmm.csv\"), or in C++ with a \
                 logging_resource_adaptor"
            }
            Some('{' | '[') => return Ok(Format::Json),
            Some('<') => "looks like a web page, not a snapshot",
            _ if text.trim_ascii_start().starts_with("version https://git-lfs") => {
                "is a Git LFS pointer: fetch the file itself with `git lfs pull`"
            }
            _ => match rmm::Header::find(text.as_bytes()) {
                Some(header) => return Ok(Format::Rmm(header)),
                None => {
                    "is not a pickle of protocol 2 to 5, nor JSON, nor an RMM log with the header \
                     Thread,Time,Action,Pointer,Size,Stream"
                }
            },
        },
    };
    Err(problem.into())
}

/// Such as `[  4711][09:41:07:120533][info  ] ----- RMM LOG BEGIN`. No JSON starts so.
fn is_debug_line(line: &str) -> bool {
    let thread = line.trim_start().strip_prefix('[').and_then(|rest| rest.split_once("]["));
    thread.is_some_and(|(thread, _)| thread.trim().parse::<u64>().is_ok())
}
