//! Per-thread encoding state, and the pool through which idle threads help with one huge text.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex};

use crate::chat::Rendered;
use crate::kernel::split::slices;
use crate::kernel::{Kernel, Segment, SegmentQueue, Spans, Workspace, marker};
use crate::library::SpecialTokens;
use crate::special::PlainTokens;
use crate::tokenizer::Engine;
use crate::{Error, Result, Tokenizer, offsets};

/// Texts from this size on are shared between threads.
const SHARED_TEXT_BYTES: usize = 2 << 20;
const SHARE_BYTES: usize = 256 << 10;

/// A tokenizer with a fixed number of workspaces, which is how many threads can encode at once.
pub struct EncoderPool {
    tokenizer: Arc<Tokenizer>,
    idle: Mutex<Vec<Workspace>>,
    returned: Condvar,
}

/// One thread's loan from an [`EncoderPool`].
pub struct Encoder<'a> {
    pool: &'a EncoderPool,
    workspace: Workspace,
    queue: SegmentQueue,
}

impl EncoderPool {
    pub fn new(tokenizer: Arc<Tokenizer>, threads: usize) -> Self {
        let idle = (0..threads.max(1)).map(|_| Workspace::default()).collect();
        Self { tokenizer, idle: Mutex::new(idle), returned: Condvar::new() }
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Waits for a free workspace.
    pub fn encoder(&self) -> Encoder<'_> {
        let mut idle = self.idle.lock();
        loop {
            // The last one returned has the warmest cache, and is most likely this thread's own.
            if let Some(workspace) = idle.pop() {
                return self.lend(workspace);
            }
            self.returned.wait(&mut idle);
        }
    }

    fn idle_encoder(&self) -> Option<Encoder<'_>> {
        self.idle.lock().pop().map(|workspace| self.lend(workspace))
    }

    fn lend(&self, workspace: Workspace) -> Encoder<'_> {
        Encoder { pool: self, workspace, queue: SegmentQueue::default() }
    }
}

impl Encoder<'_> {
    /// Appends the ids of `text`, without the tokenizer's prefix and suffix.
    pub fn encode(&mut self, text: &str, special: SpecialTokens, ids: &mut Vec<u32>) -> Result<()> {
        self.encode_with_strays(text, special, &[], ids).map(drop)
    }

    /// Like [`Self::encode`], but the added tokens with the ids in `strays` stay plain text. Returns how many it met.
    pub fn encode_with_strays(
        &mut self,
        text: &str,
        special: SpecialTokens,
        strays: &[u32],
        ids: &mut Vec<u32>,
    ) -> Result<u64> {
        let plain = PlainTokens::new(special, strays);
        match &self.pool.tokenizer.engine {
            Engine::Library(library) => plain.encode_with(library, text, ids)?,
            Engine::Kernel(kernel) => {
                let none = Spans::default();
                let encode = |segment: Segment, _: Spans| self.encode_segment(kernel, segment, ids);
                kernel.segments(text, |token| plain.contains(token), &none, &none, encode)?
            }
        }
        Ok(plain.strays_met.get())
    }

    /// Like [`Self::encode_with_strays`], and appends a byte to `mask` for each token: 1 if it overlaps a `trained`
    /// stretch of the text.
    pub fn encode_masked(
        &mut self,
        rendered: &Rendered,
        special: SpecialTokens,
        strays: &[u32],
        ids: &mut Vec<u32>,
        mask: &mut Vec<u8>,
    ) -> Result<u64> {
        let Rendered { text, trained, plain: quoted } = rendered;
        let tokenizer = &*self.pool.tokenizer;
        let plain = PlainTokens::new(special, strays);
        let first_id = ids.len();
        let first_flag = mask.len();
        let is_placed = match &tokenizer.engine {
            Engine::Kernel(kernel) => self.encode_and_place(kernel, rendered, &plain, ids, mask)?,
            Engine::Library(_) if !quoted.is_empty() => {
                return Err(Error::new(
                    "a message quotes a special token, which this slow engine cannot keep plain; \
                     special_tokens=\"match\" makes a token of it",
                ));
            }
            Engine::Library(library) => {
                plain.encode_with(library, text, ids)?;
                offsets::guess(library, text, &ids[first_id..], marker(trained, mask)).is_some()
            }
        };
        if !is_placed {
            mask.truncate(first_flag);
            tokenizer.offsets.look_up(text, &ids[first_id..], marker(trained, mask))?;
        }
        Ok(plain.strays_met.get())
    }

    /// Appends the ids and the mask of a text. Returns whether the kernel knew each token's place, as the mask needs.
    fn encode_and_place(
        &mut self,
        kernel: &Kernel,
        Rendered { text, trained, plain: quoted }: &Rendered,
        plain: &PlainTokens,
        ids: &mut Vec<u32>,
        mask: &mut Vec<u8>,
    ) -> Result<bool> {
        let mut is_placed = true;
        let mut append = |segment: Segment, trained: &Spans, own: &[u32]| {
            let first = ids.len();
            match own {
                // Most segments of a chat have one token, for which a call to copy would take longer.
                [id] => ids.push(*id),
                _ => ids.extend_from_slice(own),
            }
            kernel.fuse_unknown(ids, first);
            is_placed &= kernel.mask(segment, trained, &ids[first..], mask).is_some();
        };
        // After a failure, the queue is dropped with whatever it still holds.
        let mut queue = std::mem::take(&mut self.queue);
        let encode = |segment: Segment, trained: Spans| {
            if !queue.has_room_for(segment) {
                queue.flush(kernel, &mut self.workspace, &mut append)?;
            }
            if queue.has_room_for(segment) {
                queue.push(segment, trained);
            } else {
                let mut own = Vec::new();
                self.encode_segment(kernel, segment, &mut own)?;
                append(segment, &trained, &own);
            }
            Ok(())
        };
        kernel.segments(text, |token| plain.contains(token), &Spans::new(quoted), &Spans::new(trained), encode)?;
        queue.flush(kernel, &mut self.workspace, append)?;
        self.queue = queue;
        Ok(is_placed)
    }

    fn encode_segment(&mut self, kernel: &Kernel, segment: Segment, ids: &mut Vec<u32>) -> Result<()> {
        let first = ids.len();
        match segment {
            Segment::Token(id) => ids.push(id),
            Segment::Text(text) if text.len() < SHARED_TEXT_BYTES => kernel.encode(text, &mut self.workspace, ids)?,
            Segment::Text(text) => self.encode_shared(kernel, text, ids)?,
        }
        kernel.fuse_unknown(ids, first);
        Ok(())
    }

    /// Encodes a long text in slices, with the help of any encoder of the pool that is idle.
    fn encode_shared(&mut self, kernel: &Kernel, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let shares = slices(text, SHARE_BYTES, |text, from| kernel.splitter.safe_cut(text, from));
        let shares: Vec<(&str, OnceLock<Result<Vec<u32>>>)> = shares.map(|share| (share, OnceLock::new())).collect();
        if shares.len() == 1 {
            return kernel.encode(text, &mut self.workspace, ids);
        }
        let next = AtomicUsize::new(0);
        let encode_next = |workspace: &mut Workspace| {
            let (share, result) = shares.get(next.fetch_add(1, Ordering::Relaxed))?;
            result.get_or_init(|| {
                let mut ids = Vec::new();
                kernel.encode(share, workspace, &mut ids).map(|()| ids)
            });
            Some(())
        };
        std::thread::scope(|scope| {
            while encode_next(&mut self.workspace).is_some() {
                // Other threads run out of work one by one, so look for help after every share.
                while next.load(Ordering::Relaxed) < shares.len()
                    && let Some(mut helper) = self.pool.idle_encoder()
                {
                    scope.spawn(move || while encode_next(helper.workspace()).is_some() {});
                }
            }
        });
        for (_, result) in shares {
            ids.extend(result.into_inner().expect("every share was taken")?);
        }
        Ok(())
    }

    fn workspace(&mut self) -> &mut Workspace {
        &mut self.workspace
    }
}

impl Drop for Encoder<'_> {
    fn drop(&mut self) {
        self.pool.idle.lock().push(std::mem::take(&mut self.workspace));
        self.pool.returned.notify_one();
    }
}
