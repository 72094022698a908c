{# A rounded operand lies in patches of 8 rows by 4 vectors, which 32 threads load as one stretch. A patch's rows go
   in the order 0, 4, 1, 5, ..., so that neighbouring threads store to different banks of shared memory.
   p.band is the number of vectors in 8 rows. #}
fn patch_row(index: u32) -> u32 { return index / 8u * p.band + index % 4u * 8u + index / 4u % 2u * 4u; }

fn patch_offset(vector: u32) -> u32 { return vector / 4u * 32u + vector % 4u; }
