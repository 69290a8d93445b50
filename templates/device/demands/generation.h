// The demands of generation, beyond the shared ones.
#pragma once

#define ATTNGEN_GENERATION_DEMANDS(X)                                                         \
  X(temperature, "temperature must be finite and at least 0")                                 \
  X(top_k, "top_k must be at least 0")                                                        \
  X(top_p, "top_p must be from 0 to 1")                                                       \
  X(min_p, "min_p must be from 0 to 1")                                                       \
  X(current_top_p, "current_top_p must be from 0 to 1")                                       \
  X(top_p_decay, "top_p_decay must be above 0 and at most 1")                                 \
  X(top_p_floor, "top_p_floor must be from 0 to 1")                                           \
  X(top_p_reset_token, "top_p_reset_token must be a token id or -1")                          \
  X(repetition_penalty, "repetition_penalty must be finite and positive")                     \
  X(presence_penalty, "presence_penalty must be finite")                                      \
  X(frequency_penalty, "frequency_penalty must be finite")                                    \
  X(min_new_tokens, "min_new_tokens must be at least 0")                                      \
  X(no_repeat_ngram_size, "no_repeat_ngram_size must be at least 0")                          \
  X(request_slots, "slots must be -1 or name a slot")                                         \
  X(distinct_slots, "slots must not repeat")                                                  \
  X(sequence_lengths, "lengths must be from 0 to max_length")                                 \
  X(prompt_lengths, "prompt_lengths must be from 0 to the request's length")                  \
  X(max_lengths, "max_lengths must be at least 0")                                            \
  X(prompt_tokens, "tokens must hold a prompt of ids within the vocabulary")                  \
  X(end_tokens, "end_tokens must be -1 or lie within the vocabulary")                         \
  X(bad_word_ends, "bad_words must have ends that rise within its width, and then padding")   \
  X(bad_word_tokens, "bad_words must have tokens within the vocabulary")                      \
  X(stop_word_ends, "stop_words must have ends that rise within its width, and then padding") \
  X(stop_word_tokens, "stop_words must have tokens within the vocabulary")                    \
  X(cum_log_probs, "cum_log_probs must be finite or -inf")                                    \
  X(length_penalty, "length_penalty must be finite")                                          \
  X(diversity_rate, "diversity_rate must be finite")                                          \
  X(hypothesis_counts, "hypothesis_counts must be from 0 to the number of beams")             \
  X(hypothesis_lengths, "hypothesis_lengths must be from 0 to max_length")                    \
  X(tree_parents, "tree_parents must name beams")                                             \
  X(word_list_widths, "widths must be from 0 to the width of the collected lists")            \
  X(word_list_addresses, "addresses must be positive multiples of 4, or 0")                   \
  X(buffer_slots, "slots must be negative or name rows of the buffer")                        \
  X(range_sizes, "sizes must be from 0 to the size of the smaller tensor")                    \
  X(source_offsets, "source_offsets must give ranges within source")                          \
  X(target_offsets, "target_offsets must give ranges within target")                          \
  X(distinct_ranges, "target_offsets must give ranges that meet no other range")
