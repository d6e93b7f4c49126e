"""Saves FLAN-T5 small in NF4, where +experiment=flan_nf4_saved looks for it."""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BitsAndBytesConfig

SOURCE, TARGET = "google/flan-t5-small", "outputs/checkpoints/flan-t5-small/nf4"

nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
AutoModelForSeq2SeqLM.from_pretrained(SOURCE, quantization_config=nf4).save_pretrained(TARGET)
AutoTokenizer.from_pretrained(SOURCE).save_pretrained(TARGET)
print(f"Saved {TARGET}")
